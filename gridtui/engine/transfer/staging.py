"""Keeps the input snapshots and download checkpoints of each job that transfers files."""

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from gridtui.core.model import Attempt, Job, Step
from gridtui.core.plan import StepPlan
from gridtui.core.scheduler import Scheduler
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_transfer_pool
from gridtui.engine.step_templates import build_start_request, build_step_template
from gridtui.engine.transfer.inputs import snapshot_inputs
from gridtui.engine.transfer.result_download import ResultDownload, read_checkpoint
from gridtui.errors import EngineError, GridtuiError, InvalidInputError
from gridtui.runner.shared.filesystem import format_error_cause, is_disk_full_error
from gridtui.runner.shared.manifests import Manifest, load_manifest
from gridtui.runner.shared.protocol import AttemptResult, EndReason
from gridtui.runner.shared.result_files import (
    ERROR_ENTRY_NAME,
    FILES_ENTRY_NAME,
    OUTPUT_ENTRY_NAME,
    REPORT_ENTRY_NAME,
    resolve_destination_path,
)
from gridtui.specs.input_paths import get_shared_inputs_name, is_shared_inputs_name
from gridtui.state_directory import get_user_name

_PROGRESS_INTERVAL_SECONDS = 0.5
_CLEANUP_BATCH_SIZE = 256
# These names are part of the stored format.
_ROOT_NAME = "freight"
_CHECKPOINT_PREFIX = "arrival-"
_STAGING_PREFIX = ".arriving-"


class StagingArea:
    """Manages one directory for each job that transfers files, until the job ends."""

    def __init__(self, scheduler: Scheduler, state_path: Path, store_id: str) -> None:
        self.scheduler = scheduler
        self.state_path = state_path
        self._store_id = store_id
        self._root = state_path / _ROOT_NAME
        self._shared_inputs: dict[tuple[int, str], asyncio.Future[Manifest]] = {}
        self._downloads: dict[int, ResultDownload] = {}
        self._ended_downloads: list[ResultDownload] = []
        self._progress_times: dict[object, float] = {}

    def _get_job_directory(self, job: Job) -> Path:
        return self._root / str(job.id)

    def remove_orphaned_directories(self) -> None:
        """Remove the directories of ended jobs, which a killed engine may have left."""
        for path in self._root.iterdir() if self._root.is_dir() else ():
            if not (path.name.isdigit() and int(path.name) in self.scheduler.state.active_jobs):
                self.remove_directory(path)

    def remove_directory(self, directory: Path) -> None:
        """Delete `directory` in the background, renaming it first so that a rerun can reuse it."""
        with contextlib.suppress(OSError):
            directory = directory.rename(self._root / f"old-{os.urandom(6).hex()}")
        create_background_task(run_in_transfer_pool(shutil.rmtree, directory, True))

    async def stage_initial_inputs(self, steps: Iterable[StepPlan]) -> Path:
        """Snapshot the inputs of a new job's first steps, and return their directory.

        A step with dependencies is snapshotted on first use, as it may send their results.

        Raises:
            InvalidInputError: An input cannot be read.
            EngineError: The state directory's disk is full.
        """
        directory = self._root / f"new-{os.urandom(6).hex()}"
        paths_by_name = {
            get_shared_inputs_name(step): step.settings.send
            for step in steps
            if step.settings.send and not step.has_dependencies
        }
        try:
            for name, paths in paths_by_name.items():
                await run_in_transfer_pool(
                    snapshot_inputs, paths, directory / name, self.state_path
                )
        except (GridtuiError, OSError) as error:
            self.remove_directory(directory)
            is_disk_full = isinstance(error, EngineError) or is_disk_full_error(error)
            error_type = EngineError if is_disk_full else InvalidInputError
            raise error_type(f"An input cannot be sent: {format_file_error(error)}.") from None
        return directory

    def assign_inputs_to_job(self, directory: Path, job: Job) -> None:
        """Give `job` the `stage_initial_inputs` directory. If that fails, it is rebuilt on use."""
        with contextlib.suppress(OSError):
            directory.rename(self._get_job_directory(job))

    async def load_shared_inputs(self, job: Job, name: str) -> Manifest:
        """Return the manifest of a step's shared inputs, or raise InvalidInputError."""
        key = job.id, name
        if key not in self._shared_inputs:
            plans = (step.plan for step in job.steps if step.plan.settings.send)
            paths = next(
                (plan.settings.send for plan in plans if is_shared_inputs_name(plan, name)), ()
            )
            load = run_in_transfer_pool(
                self._load_snapshot, self._get_job_directory(job) / name, paths
            )
            self._shared_inputs[key] = create_background_task(load)
        try:
            return await asyncio.shield(self._shared_inputs[key])
        except (GridtuiError, OSError, ValueError) as error:
            self._shared_inputs.pop(key, None)
            raise InvalidInputError(format_file_error(error)) from None

    def _load_snapshot(self, directory: Path, paths: tuple[str, ...]) -> Manifest:
        if paths and not directory.exists():
            snapshot_inputs(paths, directory, self.state_path)
        return load_manifest(str(directory))

    async def copy_shared_inputs(self, step: Step, destination: Path) -> None:
        """Copy the snapshot of `step` for a batch job, which may not see the state directory."""
        name = get_shared_inputs_name(step.plan)
        await self.load_shared_inputs(step.job, name)
        source = self._get_job_directory(step.job) / name
        await run_in_transfer_pool(shutil.copytree, source, destination)

    def get_or_create_download(self, attempt: Attempt) -> ResultDownload:
        """Return the download of the results of `attempt`, resolving its paths on first use."""
        if attempt.id not in self._downloads:
            template = build_step_template(attempt.subjob.step)
            assert template.staging, "only a step that stages files has results to download"
            request = build_start_request(attempt, template, self.scheduler.state.config)
            path_templates = {
                FILES_ENTRY_NAME: template.staging.results_path_template,
                OUTPUT_ENTRY_NAME: template.output_path_template,
                ERROR_ENTRY_NAME: template.streams.error_path_template if template.streams else "",
                REPORT_ENTRY_NAME: template.report_path_template,
            }
            destinations: dict[str, str] = {}
            for name, path in path_templates.items():
                if path:
                    destinations[name] = resolve_destination_path(
                        path, template, request, get_user_name(), attempt.node_name, destinations
                    )
            parent = os.path.dirname(destinations[FILES_ENTRY_NAME])
            staging_directory = f"{parent}/{_STAGING_PREFIX}{self._store_id[:8]}-{attempt.id}"
            self._downloads[attempt.id] = ResultDownload(
                self._get_checkpoint_path(attempt), staging_directory, destinations, template.umask
            )
        return self._downloads[attempt.id]

    def _get_checkpoint_path(self, attempt: Attempt) -> Path:
        return (
            self._get_job_directory(attempt.subjob.step.job) / f"{_CHECKPOINT_PREFIX}{attempt.id}"
        )

    def verify_results(self, attempt: Attempt, result: AttemptResult) -> tuple[AttemptResult, bool]:
        """Return `result` with the downloaded files' paths, and whether the download completed."""
        download = self._downloads.get(attempt.id)
        if download and download.checkpoint.is_complete:
            checkpoint, is_fetched = download.checkpoint, download.is_committed
        else:
            checkpoint = read_checkpoint(self._get_checkpoint_path(attempt))
            is_fetched = checkpoint.is_complete
        if not is_fetched:
            if result.end_reason == EndReason.EXITED:
                message = "Its results did not arrive"
                result = result._replace(end_reason=EndReason.FETCH_FAILED, end_message=message)
            return result, False
        paths, timeline = checkpoint.destination_paths, result.trace.timeline
        if FILES_ENTRY_NAME in paths:
            timeline = [*timeline, ("fetched", result.elapsed_seconds, paths[FILES_ENTRY_NAME])]
        if streams := result.trace.streams:
            error_inode, _ = checkpoint.identities.get(ERROR_ENTRY_NAME) or (0, 0)
            error_path = paths.get(ERROR_ENTRY_NAME, "")
            streams = streams._replace(error_path=error_path, error_inode=error_inode)
        trace = result.trace._replace(
            output_path=paths.get(OUTPUT_ENTRY_NAME, ""),
            report_path=paths.get(REPORT_ENTRY_NAME, ""),
            timeline=timeline,
            output_identity=checkpoint.identities.get(OUTPUT_ENTRY_NAME),
            streams=streams,
        )
        return result._replace(trace=trace), True

    def report_progress(
        self,
        transfer_key: object,
        attempts: list[Attempt],
        text: str,
        *,
        is_immediate: bool = False,
    ) -> None:
        """Show a transfer's progress on `attempts`, with a rate limit. An empty `text` ends it."""
        now = time.monotonic()
        last_time = self._progress_times.setdefault(transfer_key, now)
        if not text:
            del self._progress_times[transfer_key]
        elif now - last_time >= _PROGRESS_INTERVAL_SECONDS:
            self._progress_times[transfer_key] = now
        elif not is_immediate:
            return
        for attempt in attempts:
            self.scheduler.handle_transfer_progress(get_engine_time(), attempt, text)

    def handle_commit(self, effects: Effects) -> None:
        """Delete the temporary files of the attempts and jobs whose end has been committed."""
        if not any(job.stages_files for job in effects.dirty_jobs):
            return
        has_partial_download = False
        for attempt, _, _ in effects.ended_attempts:
            if attempt.subjob.step.plan.stages_files and not attempt.is_batch:
                self._ended_downloads.append(self.get_or_create_download(attempt))
                has_partial_download |= not self._downloads.pop(attempt.id).is_committed
                self._progress_times.pop(attempt.id, None)
        # A committed download leaves only its checkpoint, so those are deleted in batches.
        if has_partial_download or len(self._ended_downloads) >= _CLEANUP_BATCH_SIZE:
            create_background_task(run_in_transfer_pool(_delete_downloads, self._ended_downloads))
            self._ended_downloads = []
        for job in effects.dirty_jobs:
            if job.status.ended_at is not None and job.stages_files:
                for key in [key for key in self._shared_inputs if key[0] == job.id]:
                    del self._shared_inputs[key]
                self.remove_directory(self._get_job_directory(job))


def _delete_downloads(downloads: list[ResultDownload]) -> None:
    for download in downloads:
        download.delete_temporary_files()


def format_file_error(error: Exception) -> str:
    """Return the file and the cause, or only the cause, as a failed write names no file."""
    path = getattr(error, "filename", None)
    return f"{path}: {format_error_cause(error)}" if path else format_error_cause(error)
