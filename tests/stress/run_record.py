"""The record of a chaos run, and the invariants that it must satisfy."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# This exceeds any stall of a run, and is less than any step of a clock.
MAX_DURATION_SECONDS = 1800


class SubjobResult(NamedTuple):
    """The final state of a subjob, as the engine reports it."""

    state: str
    exit_status: int | None
    node_name: str | None
    reason: str = ""
    batch_job_id: str | None = None
    duration_seconds: float = 0
    has_expected_files: bool = True
    """Whether the fetched result has the right content, or the subjob has none to fetch."""


@dataclass
class RunRecord:
    """The inputs and observations of a chaos run. Subjobs are identified by name."""

    expected_statuses: dict[str, int] = field(default_factory=dict)
    acknowledged_names: set[str] = field(default_factory=set)
    """The subjobs of the submissions that the engine acknowledged."""
    cancelled_names: set[str] = field(default_factory=set)
    """The subjobs that a cancel request selected, whether or not the engine responded."""
    orphans: set[tuple[str, str]] = field(default_factory=set)
    """Each subjob, with its node, that was unfinished when all of that node's runner was killed."""
    killed_batch_job_ids: set[str] = field(default_factory=set)
    log_lines: list[str] = field(default_factory=list)
    """The lines that the subjobs wrote as they began and ended."""
    results: dict[str, SubjobResult] = field(default_factory=dict)
    leaked_commands: list[str] = field(default_factory=list)
    """The processes and batch jobs that remained at the end."""
    tracebacks: list[str] = field(default_factory=list)
    """The unhandled exceptions in the logs of the engine and the runners."""
    has_stalled: bool = False
    """Whether the run ended early, because no job finished."""

    def list_violations(self) -> list[str]:
        """Return a message for each violated invariant."""
        events = [line.split() for line in self.log_lines]
        run_counts = Counter(name for kind, name in events if kind == "begin")
        finished_names = {name for kind, name in events if kind == "end"}
        missing_names = {*self.acknowledged_names, *run_counts} - self.results.keys()
        return [
            *(f"ran twice: {name}" for name, count in run_counts.items() if count > 1),
            *(f"missing: {name}" for name in missing_names),
            *(f"resource held twice: {name}" for kind, name in events if kind == "conflict"),
            *(
                f"wrong status: {name} is {result}"
                for name, result in self.results.items()
                if not self._is_result_correct(name, result, name in finished_names)
            ),
            *(f"process leaked: {command}" for command in self.leaked_commands),
            *(f"unhandled exception: {text[:3000]}" for text in self.tracebacks),
            *(["stalled: the run ended early"] if self.has_stalled else []),
        ]

    def _is_result_correct(self, name, result, has_finished) -> bool:
        if not 0 <= result.duration_seconds < MAX_DURATION_SECONDS:
            return False
        if result.state == "cancelled":
            return name in self.cancelled_names
        if result.state == "lost":
            if result.batch_job_id:
                return result.batch_job_id in self.killed_batch_job_ids
            return (name, result.node_name) in self.orphans
        status = self.expected_statuses[name]
        state = "failed" if status else "succeeded"
        is_complete = has_finished and result.has_expected_files
        return is_complete and (result.state, result.exit_status) == (state, status)
