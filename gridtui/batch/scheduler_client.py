"""Runs a batch scheduler's commands, and detects which scheduler is installed."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Collection, Mapping
from functools import partial
from itertools import batched
from typing import NamedTuple, Self

from gridtui.batch.dialect import BatchJobState, BatchJobStatus, SchedulerDialect, SchedulerError
from gridtui.batch.pbs import PbsProDialect, TorqueDialect
from gridtui.batch.sge import GridEngineDialect
from gridtui.batch.slurm import SlurmDialect
from gridtui.config.schema import QueueConfig, SchedulerName
from gridtui.errors import InvalidInputError
from gridtui.runner.shared.process_limits import ProcessLimits, apply_process_limits
from gridtui.state_directory import get_user_name

DIALECTS: Mapping[SchedulerName, SchedulerDialect] = {
    "slurm": SlurmDialect(),
    "sge": GridEngineDialect(),
    "pbspro": PbsProDialect(),
    "torque": TorqueDialect(),
}
"""The supported schedulers, in the order in which `detect_scheduler` tries them."""

# A scheduler stores the environment of its submit command, so commands get only these variables.
_COMMAND_VARIABLE_PATTERN = re.compile(
    "PATH|HOME|USER|LOGNAME|LD_LIBRARY_PATH|KRB5CCNAME|SLURM_(CONF|CONF_SERVER|JWT)"
    "|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION)|SGE_(ROOT|CELL|CLUSTER_NAME|QMASTER_PORT)"
    "|PBS_(DEFAULT|SERVER|CONF_FILE|EXEC|HOME)"
)
_PROBE_TIMEOUT_SECONDS = 5.0
_MAX_IDS_PER_COMMAND = 500
_MAX_ERROR_LENGTH = 500


class UnknownOutcomeError(SchedulerError):
    """A scheduler command timed out or failed transiently, and may still have taken effect."""


class QueueLimitError(SchedulerError):
    """The scheduler rejected a submission, because it would exceed a limit on queued jobs."""


class SchedulerClient(NamedTuple):
    """A blocking client that runs the commands of one cluster's scheduler.

    The dialect and the environment select the cluster. Equal clients can share a poll.
    """

    dialect: SchedulerDialect
    environ: tuple[tuple[str, str], ...]
    timeout_seconds: float

    @classmethod
    def from_queue(cls, queue: QueueConfig, environ: Mapping[str, str]) -> Self:
        """Create a client for a batch `queue`, with the variables of `environ` that it needs."""
        assert queue.scheduler
        dialect = DIALECTS[queue.scheduler].bind_queue(queue, environ)
        names = set(filter(_COMMAND_VARIABLE_PATTERN.fullmatch, environ))
        names.difference_update(dialect.list_overridden_variables(queue))
        variables = tuple((name, environ[name]) for name in sorted(names))
        return cls(dialect, variables, queue.command_timeout)

    def find_missing_programs(self) -> list[str]:
        """Return the scheduler's submit, list and cancel programs that are not on PATH."""
        dialect = self.dialect
        search_path = dict(self.environ).get("PATH", os.defpath)
        programs = dialect.submit_command[0], dialect.list_program, dialect.cancel_program
        return [program for program in programs if not shutil.which(program, path=search_path)]

    def require_programs(self) -> None:
        """Raise `InvalidInputError` if one of the scheduler's programs is not on PATH."""
        if missing := self.find_missing_programs():
            raise InvalidInputError(
                f"{self.dialect.display_name} cannot be used from here: {', '.join(missing)} "
                f"{'are' if len(missing) > 1 else 'is'} not on PATH. Submit from a login node of "
                "the cluster, load its module first, or pass --local."
            )

    def run_command(
        self, command: list[str], cwd: str = "/", limits: ProcessLimits | None = None
    ) -> str:
        """Run `command` in the directory `cwd` and under `limits`, and return its standard output.

        Raises:
            UnknownOutcomeError: The command timed out, or was killed by a signal.
            SchedulerError: The command could not start, or exited with a nonzero status.
        """
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=dict(self.environ),
                cwd=cwd,
                errors="replace",
                start_new_session=True,
                preexec_fn=partial(apply_process_limits, limits) if limits else None,
            )
        except OSError as error:
            raise SchedulerError(f"{command[0]} cannot be run: {error.strerror}") from None
        except subprocess.SubprocessError:
            raise SchedulerError(f"{command[0]} cannot be run under your ulimit -v") from None
        with process:
            try:
                stdout, stderr = process.communicate(timeout=self.timeout_seconds)
            except subprocess.TimeoutExpired:
                # Sites wrap these commands in scripts, whose children must be killed too.
                os.killpg(process.pid, signal.SIGKILL)
                message = f"{command[0]} timed out after {self.timeout_seconds:g} s"
                raise UnknownOutcomeError(message) from None
        if process.returncode:
            message = " ".join((stderr or stdout).split())[-_MAX_ERROR_LENGTH:]
            error_class = UnknownOutcomeError if process.returncode < 0 else SchedulerError
            raise error_class(message or f"{command[0]} ended with status {process.returncode}")
        return stdout

    def submit_script(
        self, script_path: str, submit_directory: str, limits: ProcessLimits | None = None
    ) -> str:
        """Submit a batch script from `submit_directory`, if it exists, and return the job's ID.

        The command runs under the submitter's `limits`, which Slurm passes on to the batch job.

        Raises:
            QueueLimitError: The scheduler rejected the script for a limit on queued jobs.
            UnknownOutcomeError: The scheduler may or may not have accepted the script.
            SchedulerError: The scheduler rejected the script.
        """
        dialect = self.dialect
        cwd = submit_directory if os.path.isdir(submit_directory) else "/"
        try:
            run_command = partial(self.run_command, cwd=cwd, limits=limits)
            output = dialect.submit_script(run_command, script_path)
        except SchedulerError as error:
            if re.search(dialect.queue_limit_pattern, str(error), re.IGNORECASE):
                raise QueueLimitError(str(error)) from None
            if re.search(dialect.transient_error_pattern, str(error), re.IGNORECASE):
                raise UnknownOutcomeError(str(error)) from None
            raise
        if submission_id := dialect.parse_submission_id(output):
            return submission_id
        raise UnknownOutcomeError(f"{dialect.submit_command[0]} printed no job id")

    def list_jobs(self, submission_ids: Collection[str] = ()) -> list[BatchJobStatus]:
        """Return the status of the current user's batch jobs, or raise `SchedulerError`.

        The listing also covers any other cluster to which one of `submission_ids` went.
        """
        return self.dialect.list_jobs(self.run_command, get_user_name(), submission_ids)

    def query_accounting(self, submission_id: str) -> list[BatchJobStatus]:
        """Return a record for each batch job of a submission, or none if they are unavailable.

        Of several records, it is the last that names a cause, as a second run exits normally.
        """
        records: dict[tuple[str, int], BatchJobStatus] = {}
        with contextlib.suppress(SchedulerError):
            for record in self.dialect.query_accounting(self.run_command, submission_id):
                key = record.name, record.array_index
                if key not in records or record.state is not BatchJobState.ENDED:
                    records[key] = record
        return list(records.values())

    def cancel_jobs(self, batch_job_ids: list[str]) -> None:
        """Cancel batch jobs. Errors are ignored, as a job that has just ended causes one."""
        for chunk in batched(batch_job_ids, _MAX_IDS_PER_COMMAND, strict=False):
            for command in self.dialect.build_cancel_commands(chunk):
                with contextlib.suppress(SchedulerError):
                    self.run_command(command)

    def query_max_array_size(self) -> int | None:
        """Return the maximum number of batch jobs in an array, or None if it is unknown."""
        client = self._replace(timeout_seconds=_PROBE_TIMEOUT_SECONDS)
        with contextlib.suppress(SchedulerError):
            return self.dialect.query_max_array_size(client.run_command)
        return None


def detect_scheduler(environ: Mapping[str, str]) -> SchedulerName | None:
    """Return the first scheduler whose programs are on PATH and whose server responds."""
    for name, dialect in DIALECTS.items():
        queue = QueueConfig(scheduler=name, command_timeout=_PROBE_TIMEOUT_SECONDS)
        client = SchedulerClient.from_queue(queue, environ)
        with contextlib.suppress(SchedulerError):
            if not client.find_missing_programs() and dialect.is_available(client.run_command):
                return name
    return None
