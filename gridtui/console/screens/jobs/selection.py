"""Finds the jobs or subjobs that an operation on the Jobs screen applies to."""

from collections.abc import Sequence
from dataclasses import dataclass

from gridtui.console.screens.jobs.failure_table import FailureCauseTable
from gridtui.console.screens.jobs.job_table import JobTable
from gridtui.console.screens.jobs.subjob_table import SubjobTable
from gridtui.console.state.applicability import applies_to_job, applies_to_subjob
from gridtui.console.state.operations import OperationTargets
from gridtui.core.reporting.views import SubjobView

_JOB_OPERATIONS = ("priority", "forget", "reload")
"""Operations that apply to a job, whichever table has the focus."""


@dataclass
class Selection:
    """The rows that the focus, the cursors, the marks and the filters of three tables select."""

    job_table: JobTable
    cause_table: FailureCauseTable
    subjob_table: SubjobTable

    @property
    def active_table(self) -> JobTable | SubjobTable:
        """The table that filtering, sorting and marking apply to."""
        return (
            self.job_table if self.job_table.screen.focused is self.job_table else self.subjob_table
        )

    def is_operation_applicable(self, operation_name: str) -> bool:
        """Return False if the operation cannot apply to the job, or to the one selected subjob."""
        job, table = self.job_table.current_job, self.active_table
        if job is None or table.marked_keys:
            return job is not None
        subjob = self.subjob_table.current_subjob
        is_subjob_selected = subjob and self.job_table.screen.focused not in (
            self.job_table,
            self.cause_table,
        )
        if subjob and is_subjob_selected and operation_name not in _JOB_OPERATIONS:
            return applies_to_subjob(operation_name, subjob)
        return applies_to_job(operation_name, job)

    def get_targets(self, operation_name: str) -> OperationTargets:
        """Return the jobs or subjobs of the marked rows, or else of the row at the cursor."""
        if self.job_table.screen.focused is self.job_table:
            return self._make_job_targets(operation_name, self.job_table.selected_keys)
        if operation_name in _JOB_OPERATIONS:
            job_id = self.job_table.current_key
            return self._make_job_targets(operation_name, [] if job_id is None else [job_id])
        if self.job_table.screen.focused is self.cause_table:
            return self._find_subjob_targets(operation_name, self.cause_table.filter_query)
        return _make_subjob_targets(operation_name, self.subjob_table.get_selected_subjobs())

    def get_filter_matches(self, operation_name: str) -> OperationTargets | None:
        """Return all that the filter matches, or None if the dialog should not offer that."""
        table = self.active_table
        if (
            not table.filter_query
            or table.marked_keys
            or self.job_table.screen.focused is self.cause_table
        ):
            return None
        if isinstance(table, JobTable):
            return self._make_job_targets(operation_name, table.row_keys)
        if operation_name in _JOB_OPERATIONS:
            return None
        return self._find_subjob_targets(operation_name, table.filter_query)

    def _make_job_targets(self, operation_name: str, job_ids: Sequence[int]) -> OperationTargets:
        selected = map(self.job_table.context.engine_state.jobs.get, job_ids)
        jobs = [job for job in selected if job and applies_to_job(operation_name, job)]
        name = jobs[0].name if len(jobs) == 1 else ""
        return OperationTargets("job", [str(job.id) for job in jobs], name)

    def _find_subjob_targets(self, operation_name: str, query: str) -> OperationTargets:
        model = self.subjob_table.model
        return _make_subjob_targets(operation_name, model.find_matching_rows(model.steps, query))


def _make_subjob_targets(operation_name: str, rows: list[SubjobView]) -> OperationTargets:
    rows = [row for row in rows if applies_to_subjob(operation_name, row)]
    state = rows[0].state_label if len(rows) == 1 else ""
    return OperationTargets("subjob", [row.id for row in rows], state)
