"""The types of the keyword arguments that describe a job. They are the keys of a job file.

None stands for an omitted key. A test compares these types with the specs and the settings.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Literal, TypedDict

from gridtui.config.schema import SchedulerName

type KindName = Literal["task", "run", "grid", "array", "flow", "each", "sweep", "split", "nodes"]
type FilePath = str | PathLike[str]
type FilePaths = FilePath | Iterable[FilePath]
type Duration = float | str | timedelta
type Names = str | Iterable[str]
type JobIds = int | str | Iterable[int | str]


class SettingKeywords(TypedDict, total=False):
    """The settings, which docs/settings.md describes."""

    queue: str | None
    priority: int | None
    cpus: int | None
    memory: str | None
    gpus: int | None
    resources: Names | None
    temp: FilePath | None
    out: FilePath | None
    err: FilePath | None
    stdin: FilePath | None
    rep: FilePath | None
    send: FilePaths | None
    fetch: FilePaths | None
    time_limit: Duration | None
    deadline: Duration | None
    cancel_wait_time: Duration | None
    datainfo_delimiter: str | None
    warning_threshold: int | None
    error_threshold: int | None
    retries: int | None
    retry_delay: Duration | None
    retry_growth: float | None
    failover: bool | None
    tolerated_failures: int | str | None
    max_failures: int | None
    max_running: int | None
    node_wait_time: Duration | None
    hook_time_limit: Duration | None
    just_exec_delay: Duration | None
    keep_background: bool | None
    notify: str | None
    shell: str | Sequence[str] | None
    exec_line: str | None
    pre_exec: str | None
    just_exec: str | None
    kill_script: str | None
    post_exec: str | None
    exec_write: str | None
    post_exec_write: str | None
    use_file: FilePath | None
    file_head: str | None
    file_line: str | None
    coll_nodes: bool | None
    file_tail: str | None


class RerunKeywords(SettingKeywords, total=False):
    """What a rerun can change."""

    dir: FilePath | None
    env: Mapping[str, FilePath | float] | None


class CommonKeywords(RerunKeywords, total=False):
    """The keys of every kind of job."""

    name: str | None
    nodes: Names | None
    scheduler: SchedulerName | None
    local: bool | None
    partition: str | None
    walltime: Duration | None
    group_size: int | None
    max_jobs: int | None
    max_running_jobs: int | None
    at: str | datetime | timedelta | None
    due: str | datetime | timedelta | None
    depends_on: JobIds | None
    depends_on_end: JobIds | None
    wait_for_file: FilePaths | None
    hold: bool | None


class JobKeywords(CommonKeywords, total=False):
    """The keys of any kind of job."""

    command: FilePath | Sequence[object] | None
    # task
    np: int | None
    # sweep
    params: Mapping[str, object] | None
    csv: FilePath | None
    commands: FilePath | None
    # each
    files: FilePaths | None
    from_: FilePath | None
    # split
    file: FilePath | None
    parts: int | None
    block: str | None
    header: int | None
    copies: int | None
    # grid
    placement: FilePath | None
    pre: str | None
    post: str | None
    steps: Iterable[Mapping[str, object]] | None
    # array
    count: int | None
    independent_rounds: bool | None
    batch_memory: float | str | None
    after: str | None
    directives: Names | None
    setup: Names | None
    # flow
    notation: str | None
    orders: Mapping[str, Mapping[str, object]] | None
