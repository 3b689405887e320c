"""What precedes an attempt's first process: its slot, environment, files and start record."""

import contextlib
import time
from typing import TYPE_CHECKING, Dict, Iterator, List, Optional

from ..journal_records import COMMAND_PROCESS_NAME, StartRecord
from ..pending_queue import get_local_slot_count
from ..process.clock import round_to_microseconds
from ..process.tree import TOKEN_ENV_NAME
from ..shared import variables
from ..shared.filesystem import encode_utf8
from ..shared.protocol import (
    EMPTY_GRANT,
    AttemptPhase,
    AttemptResult,
    AttemptTrace,
    EndReason,
    StartRequest,
    UserMessageKind,
)
from . import allocation
from .base_attempt import NotStartedError
from .context import RunnerContext
from .process_control import SHORTAGE_RETRY_SECONDS, ProcessAttempt
from .template import PreparedTemplate
from .workspace import DiskFullError, LaunchError, ShortageError, Workspace

if TYPE_CHECKING:
    from .streams import AttemptStreams


class WorkspaceAttempt(ProcessAttempt):
    """The base class of attempts that create a `Workspace` for a `StartRequest`."""

    def __init__(
        self, context: RunnerContext, prepared_template: PreparedTemplate, start: StartRequest
    ) -> None:
        template = prepared_template.template
        self._slot_index = context.slot_table.acquire_index(start.attempt_id)
        self._grant = start.grant or EMPTY_GRANT
        if self._grant.gpu_count and not self._grant.gpu_ids:
            self._grant = allocation.assign_batch_gpus(self._grant, context.node, self._slot_index)
            start = start._replace(grant=self._grant)
        self._time_limit_seconds = self._grant.time_limit_seconds or template.time_limit_seconds
        # Only short subjobs reuse temporary directories, and only if no process can still use them.
        can_reuse_directory = start.is_prefetched and not (
            template.temp_path_template or template.keep_background
        )
        pool = context.temp_directory_pool if can_reuse_directory else None
        workspace = Workspace(prepared_template, start, pool)
        slot_count = get_local_slot_count(start)
        super().__init__(context, start.attempt_id, slot_count, prepared_template, workspace)
        self.start_request = start
        self.started_at = time.time()  # Unix time
        self.pid = 0
        self._streams: "Optional[AttemptStreams]" = None

    def build_trace(self) -> AttemptTrace:
        slot_allocations = self.start_request.slot_allocations
        return AttemptTrace(
            started_at=self.started_at,
            pid=self.pid,
            working_directory=self.prepared_template.working_directory,
            temp_directory=self.workspace.temp_directory,
            use_file_path=self.workspace.use_file_path,
            output_path=self.workspace.output_path,
            report_path=self.workspace.report_path,
            timeline=self.timeline[:],
            output_identity=self.workspace.output_identity,
            streams=self._streams.build_trace() if self._streams else None,
            slot_allocations=slot_allocations if len(slot_allocations) > 1 else None,
        )

    def _build_result(self) -> AttemptResult:
        """Return the result as it is now. The end reason must be set."""
        raise NotImplementedError

    def _build_variables(self, command: Optional[List[str]] = None) -> Dict[str, str]:
        """Return the current pseudo-variables. `command` overrides the command and arguments."""
        node = self.context.node
        template = self.template._replace(command=command) if command else self.template
        start = self.start_request._replace(args=[]) if command else self.start_request
        result = self._build_result() if self.phase is AttemptPhase.FINISHING else None
        return variables.build_pseudo_variables(
            template, start, node.user, node.home_directory, self.build_trace(), result, node.name
        )

    def _prepare_attempt(self) -> Iterator[float]:
        """Build the environment, create the attempt's files and write its start record.

        Raises DiskFullError, after removing the files, if there is no space for them or the record.
        """
        if self.workspace.stream_spec:
            from .streams import AttemptStreams

            self._streams = AttemptStreams(self, self.workspace)
        self.set_phase(AttemptPhase.PREPARING)
        if self.template.setup_lines:
            yield from self._apply_queue_setup()
        if self.recorded_processes:
            self._restore_workspace()
            return
        try:
            while not self._try_create_workspace():
                yield time.monotonic() + SHORTAGE_RETRY_SECONDS
            self._write_start_record()
        except (DiskFullError, NotStartedError):
            self.workspace.remove_created_paths()
            raise
        self._add_workspace_variables()
        warning = self.context.take_limits_warning(self.template.job_id)
        if warning:
            self.send_user_message(UserMessageKind.MESSAGE, warning)

    def _apply_queue_setup(self) -> Iterator[float]:
        """Wait for the job's `setup`. After a command has started, only its hooks need that."""
        from .queue_setup import apply_queue_setup

        is_adopted = COMMAND_PROCESS_NAME in self.recorded_processes
        try:
            if self.template.hooks or not is_adopted:
                yield from apply_queue_setup(self, self.prepared_template)
        except LaunchError as error:
            if not is_adopted:
                self.set_end_reason(EndReason.LAUNCH_FAILED, str(error))

    def _restore_workspace(self) -> None:
        record = self.context.journal.entries[self.attempt_id].start_record
        assert record
        self.started_at = record.trace.started_at
        self.workspace.restore_paths(record)
        with contextlib.suppress(LaunchError):
            self.env = self._build_env()
        self._add_workspace_variables()

    def _try_create_workspace(self) -> bool:
        """Build `env` and create the files, or set the end reason. Return False to try again."""
        temp_name = self.context.journal.build_temp_name(self.attempt_id)
        try:
            if self.cancel_request:
                self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
            else:
                self.env = self._build_env()
                if not self.template.temp_path_template:
                    parent = self.prepared_template.get_temp_parent()
                    self.context.activity.record_temp_directory(f"{parent}/{temp_name}")
                self.workspace.create_files(temp_name, self._build_variables)
        except ShortageError as error:
            self.workspace.remove_created_paths()
            self.set_wait_reason(str(error))
            return False
        except LaunchError as error:
            self.set_end_reason(EndReason.LAUNCH_FAILED, str(error))
        self.set_wait_reason("")
        return True

    def _add_workspace_variables(self) -> None:
        allocation.add_attempt_variables(self.env, self._grant, self._slot_index)
        self.env[TOKEN_ENV_NAME] = self.process_tree.token
        self.env[b"TEMP_DIR"] = encode_utf8(self.workspace.temp_directory)
        self.env[b"GRIDTUI_OUTPUT"] = encode_utf8(self.workspace.output_values_path)

    def _build_env(self) -> Dict[bytes, bytes]:
        error_message = allocation.describe_missing_gpus(self._grant, self._slot_index)
        if error_message:
            raise LaunchError(error_message)
        try:
            return self.prepared_template.build_env(self.start_request)
        except ValueError:
            raise LaunchError("The environment is not valid Unicode. Check --env.") from None

    def _write_start_record(self) -> None:
        """Write the attempt's StartRecord, or raise DiskFullError or NotStartedError."""
        journal = self.context.journal
        workspace = self.workspace
        record = StartRecord(
            boot_id=self.context.node.boot_id,
            slot_count=self.slot_count,
            cancel_wait_seconds=self.template.cancel_wait_seconds,
            created_paths=self.workspace.created_paths,
            trace=self.build_trace(),
            monotonic_started_at=round_to_microseconds(self.monotonic_started_at),
            time_limit_seconds=self._time_limit_seconds,
            needs_template=bool(workspace.stdout_path or self.template.collects_outputs)
            or "post_exec" in self.template.hooks,
            keep_background=self.template.keep_background,
            workspace_state=workspace.get_state(),
            slot_index=self._slot_index,
            memory_limit_bytes=self._grant.memory_limit_bytes,
        )
        try:
            journal.write_start_record(self.attempt_id, record)
        except OSError as error:
            problem = f"{journal.path} cannot be written"
            raise DiskFullError(problem, error, is_node_fault=True) from None
        if not self.context.has_original_supervisor():
            # The next supervisor may have read the journal, and found that the attempt never ran.
            raise NotStartedError
        if self.end_reason:
            self.save_checkpoint(end_reason=self.end_reason, end_message=self.end_message)
