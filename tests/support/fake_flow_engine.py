"""A fake engine for tests of the flow screen."""

from msgspec import structs

from gridtui.core.plan import JobKind
from gridtui.core.reporting import views
from gridtui.core.states import SubjobState
from tests.support.fake_engine import FakeEngine, build_subjob_row
from tests.support.flow_examples import EXAMPLE_FLOW

_ORDER_STATES = {
    **dict.fromkeys("ABCD", SubjobState.SUCCEEDED),
    "E": SubjobState.RUNNING,
    "F": SubjobState.QUEUED,
    "G": SubjobState.SUCCEEDED,
    "J": SubjobState.FAILED,
    **dict.fromkeys("KIZ", SubjobState.WAITING),
}
_GRID_SUBJOB_STATES = (
    [SubjobState.SUCCEEDED] * 5 + [SubjobState.RUNNING] * 3 + [SubjobState.QUEUED] * 4
)


class FakeFlowEngine(FakeEngine):
    """A FakeEngine whose job 5 is a running flow with a failed order and a grid order."""

    def __init__(self, directory, **options):
        super().__init__(directory, **options)
        self.job_names[5] = "close"
        self.step_names = [*_ORDER_STATES, "H/main"]
        self.step_values = {
            "A": {"key1": "value1", "a": "2027-01"},
            "D": {"c": "2027-01", "d": "41"},
        }
        self.rows_by_job[5] = [
            structs.replace(build_subjob_row(5, step, state, name, step), index=0)
            for step, (name, state) in enumerate(_ORDER_STATES.items())
        ]
        self.rows_by_job[5][7] = structs.replace(
            self.rows_by_job[5][7], reason="exit status 3", exit_status=3
        )
        self.rows_by_job[5] += [
            build_subjob_row(5, index, state, step_index=11)
            for index, state in enumerate(_GRID_SUBJOB_STATES)
        ]

    def build_job_view(self, job_id):
        view = super().build_job_view(job_id)
        return structs.replace(view, kind=JobKind.FLOW) if job_id == 5 else view

    def get_job(self, job_id):
        if job_id != "5":
            return super().get_job(job_id)
        steps = [
            views.StepView(
                index, name, "work", ("x.sh",), "/data", {}, self.step_values.get(name, {})
            )
            for index, name in enumerate(self.step_names)
        ]
        return structs.replace(super().get_job(job_id), steps=steps, flow_source=EXAMPLE_FLOW)
