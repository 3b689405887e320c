"""The job settings. Options, environment variables, validation and help derive from this module."""

from enum import Enum
from typing import Annotated, NamedTuple

from msgspec import Struct

from gridtui.config.value_types import (
    BOOLEAN_TYPE,
    DURATION_TYPE,
    EXEC_LINE_TYPE,
    EXIT_STATUS_TYPE,
    GLOB_LIST_TYPE,
    GROWTH_FACTOR_TYPE,
    HOOK_TYPE,
    NAME_TYPE,
    NONEMPTY_TEXT_TYPE,
    OPTIONAL_COUNT_TYPE,
    OPTIONAL_CPU_COUNT_TYPE,
    OPTIONAL_FILE_TYPE,
    OPTIONAL_MEMORY_TYPE,
    OPTIONAL_PATH_TYPE,
    OPTIONAL_TEMP_TYPE,
    OPTIONAL_TEXT_TYPE,
    OPTIONAL_TIME_LIMIT_TYPE,
    OPTIONAL_TOLERANCE_TYPE,
    PATH_LIST_TYPE,
    RESOURCE_LIST_TYPE,
    SHELL_TYPE,
    TIME_LIMIT_TYPE,
    ValueType,
    build_integer_type,
)

LOCAL_NAME = "local"
"""The name of the built-in queue, and of its one node: this machine."""
DEFAULT_OUTPUT_DIRECTORY = "$dir/gridtui-$job"
STDIN_LITERAL = "-"
"""The value of `stdin` that stands for the submitter's own standard input."""

SettingOverrides = dict[str, object]
"""Values for some of the settings, already validated."""


class SettingGroup(Enum):
    """The sections of a submitting command's --help, in order. The values are their titles."""

    COMMON = "Options"
    START = "When it starts"
    FILES = "Files"
    LIMITS = "Limits"
    RESULTS = "Failures and retries"
    BATCH = "Batch jobs"
    HOOKS = "Execution and hooks"
    HOST_FILE = "Host file"


class SettingDefinition(NamedTuple):
    """How a setting is parsed and documented. Each field of `Settings` is annotated with one."""

    group: SettingGroup
    value_type: ValueType
    help_text: str
    environment_variable: str = ""
    is_job_level: bool = False
    """Whether the setting applies only to a whole job, and not to a step or order."""


class Settings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The effective settings of a job or step. The field names are public, and are stored."""

    queue: Annotated[
        str,
        SettingDefinition(
            SettingGroup.COMMON, NAME_TYPE, "The queue that runs the job.", "QS_QUEUE"
        ),
    ] = LOCAL_NAME
    priority: Annotated[
        int,
        SettingDefinition(
            SettingGroup.COMMON,
            build_integer_type(0, 256),
            "0 to 256. Higher starts first, then older.",
            "QS_PRIORITY",
        ),
    ] = 10
    cpus: Annotated[
        int | None,
        SettingDefinition(
            SettingGroup.COMMON,
            OPTIONAL_CPU_COUNT_TYPE,
            "Slots for each subjob, or each rank of --np.  [default: 1]",
        ),
    ] = None
    memory: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.COMMON, OPTIONAL_MEMORY_TYPE, "Memory for each subjob, such as 500M or 6G."
        ),
    ] = None
    gpus: Annotated[
        int,
        SettingDefinition(
            SettingGroup.COMMON, build_integer_type(0, 1024), "Whole GPUs for each subjob."
        ),
    ] = 0
    resources: Annotated[
        tuple[str, ...],
        SettingDefinition(
            SettingGroup.LIMITS, RESOURCE_LIST_TYPE, "A named resource that each subjob holds."
        ),
    ] = ()
    temp: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.FILES,
            OPTIONAL_TEMP_TYPE,
            "The temporary directory. Default: a new one.",
            "QS_TEMP",
        ),
    ] = None
    out: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.FILES,
            OPTIONAL_PATH_TYPE,
            "The file for standard output and error.",
            "QS_OUT",
        ),
    ] = f"{DEFAULT_OUTPUT_DIRECTORY}/$name.out"
    err: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.FILES, OPTIONAL_PATH_TYPE, "A separate file for standard error."
        ),
    ] = None
    stdin: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.FILES,
            OPTIONAL_FILE_TYPE,
            "A file for each attempt's standard input. - stores what is piped.",
        ),
    ] = None
    rep: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.FILES, OPTIONAL_PATH_TYPE, "The file for the report.", "QS_REP"
        ),
    ] = f"{DEFAULT_OUTPUT_DIRECTORY}/$name.rep"
    send: Annotated[
        tuple[str, ...],
        SettingDefinition(
            SettingGroup.FILES, PATH_LIST_TYPE, "A file or directory to copy to each subjob."
        ),
    ] = ()
    fetch: Annotated[
        tuple[str, ...],
        SettingDefinition(
            SettingGroup.FILES, GLOB_LIST_TYPE, "Files to copy back to gridtui-$job/$name/."
        ),
    ] = ()
    time_limit: Annotated[
        float | None,
        SettingDefinition(
            SettingGroup.COMMON,
            OPTIONAL_TIME_LIMIT_TYPE,
            "How long a subjob's command may run.",
            "QS_TIMELIM",
        ),
    ] = None
    deadline: Annotated[
        float | None,
        SettingDefinition(
            SettingGroup.LIMITS,
            OPTIONAL_TIME_LIMIT_TYPE,
            "Cancel the whole job after this long.",
            is_job_level=True,
        ),
    ] = None
    cancel_wait_time: Annotated[
        float,
        SettingDefinition(
            SettingGroup.LIMITS,
            DURATION_TYPE,
            "The delay from SIGTERM to SIGKILL.",
            "CANCEL_WAIT_TIME",
        ),
    ] = 30
    datainfo_delimiter: Annotated[
        str,
        SettingDefinition(
            SettingGroup.FILES,
            NONEMPTY_TEXT_TYPE,
            "The delimiter of a placement's info values.",
            "DATAINFO_DELIMITER",
        ),
    ] = ","
    warning_threshold: Annotated[
        int,
        SettingDefinition(
            SettingGroup.RESULTS, EXIT_STATUS_TYPE, "The highest exit status that is a success."
        ),
    ] = 0
    error_threshold: Annotated[
        int,
        SettingDefinition(
            SettingGroup.RESULTS, EXIT_STATUS_TYPE, "The highest exit status that is a warning."
        ),
    ] = 0
    retries: Annotated[
        int,
        SettingDefinition(
            SettingGroup.COMMON,
            build_integer_type(0, 1000),
            "Further attempts after a failure or a timeout.",
        ),
    ] = 0
    retry_delay: Annotated[
        float,
        SettingDefinition(SettingGroup.RESULTS, DURATION_TYPE, "The delay before each retry."),
    ] = 5
    retry_growth: Annotated[
        float,
        SettingDefinition(
            SettingGroup.RESULTS,
            GROWTH_FACTOR_TYPE,
            "A retry multiplies an exceeded memory or time limit by this.",
        ),
    ] = 1
    failover: Annotated[
        bool,
        SettingDefinition(
            SettingGroup.RESULTS,
            BOOLEAN_TYPE,
            "Run a data id's next step on another of its nodes if its node cannot be used.",
        ),
    ] = False
    tolerated_failures: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.RESULTS,
            OPTIONAL_TOLERANCE_TYPE,
            "Run later steps although this many of a step's subjobs failed.",
        ),
    ] = None
    max_failures: Annotated[
        int | None,
        SettingDefinition(
            SettingGroup.LIMITS,
            OPTIONAL_COUNT_TYPE,
            "Start no more subjobs once this many have failed.",
        ),
    ] = None
    max_running: Annotated[
        int | None,
        SettingDefinition(
            SettingGroup.COMMON,
            OPTIONAL_COUNT_TYPE,
            "Run at most this many of the job's subjobs at once.",
        ),
    ] = None
    node_wait_time: Annotated[
        float,
        SettingDefinition(
            SettingGroup.LIMITS,
            DURATION_TYPE,
            "After this long, skip subjobs whose nodes never connected, and notify if blocked.",
        ),
    ] = 60
    hook_time_limit: Annotated[
        float, SettingDefinition(SettingGroup.HOOKS, TIME_LIMIT_TYPE, "How long a hook may run.")
    ] = 300
    just_exec_delay: Annotated[
        float, SettingDefinition(SettingGroup.HOOKS, DURATION_TYPE, "The delay before just_exec.")
    ] = 5
    keep_background: Annotated[
        bool,
        SettingDefinition(
            SettingGroup.HOOKS, BOOLEAN_TYPE, "Keep a finished command's background processes."
        ),
    ] = False
    notify: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.RESULTS,
            HOOK_TYPE,
            "Runs on this machine when the job fails, is blocked, is late or ends.",
            is_job_level=True,
        ),
    ] = None
    shell: Annotated[
        str,
        SettingDefinition(
            SettingGroup.HOOKS, SHELL_TYPE, "Run a command that is one string through this shell."
        ),
    ] = "/bin/sh -c"
    exec_line: Annotated[
        str, SettingDefinition(SettingGroup.HOOKS, EXEC_LINE_TYPE, "The command that is run.")
    ] = "$task"
    pre_exec: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.HOOKS, HOOK_TYPE, "Runs first. If it fails, the subjob fails."
        ),
    ] = None
    just_exec: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.HOOKS, HOOK_TYPE, "Runs alongside the command, after a delay."
        ),
    ] = None
    kill_script: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOOKS, HOOK_TYPE, "Runs when the processes have exited."),
    ] = None
    post_exec: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOOKS, HOOK_TYPE, "Runs after the report is written."),
    ] = None
    exec_write: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOOKS, OPTIONAL_TEXT_TYPE, "A message sent at the start."),
    ] = None
    post_exec_write: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOOKS, OPTIONAL_TEXT_TYPE, "A message sent at the end."),
    ] = None
    use_file: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.HOST_FILE, OPTIONAL_PATH_TYPE, "A file to write, such as a host file."
        ),
    ] = None
    file_head: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOST_FILE, OPTIONAL_TEXT_TYPE, "The header of use_file."),
    ] = None
    file_line: Annotated[
        str | None,
        SettingDefinition(
            SettingGroup.HOST_FILE, OPTIONAL_TEXT_TYPE, "The line of use_file for each processor."
        ),
    ] = None
    coll_nodes: Annotated[
        bool,
        SettingDefinition(
            SettingGroup.HOST_FILE, BOOLEAN_TYPE, "Write file_line once for each node."
        ),
    ] = False
    file_tail: Annotated[
        str | None,
        SettingDefinition(SettingGroup.HOST_FILE, OPTIONAL_TEXT_TYPE, "The footer of use_file."),
    ] = None

    @property
    def error_template(self) -> str:
        """`err`, or "" if standard error goes to the `out` file."""
        return "" if self.err in (None, self.out, "$out", "${out}") else str(self.err)


def format_option_name(name: str) -> str:
    """Return the command-line option of the setting `name`, such as "--time-limit"."""
    return "--" + name.replace("_", "-")


DEFAULT_SETTINGS = Settings()
SETTING_DEFINITIONS: dict[str, SettingDefinition] = {
    name: annotation.__metadata__[0] for name, annotation in Settings.__annotations__.items()
}
