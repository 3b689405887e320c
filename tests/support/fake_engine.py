"""A fake engine with fixed jobs and a fixed clock."""

import queue
from collections import Counter
from datetime import UTC, datetime

from msgspec import structs

from gridtui.config.settings import Settings
from gridtui.console.app import ConsoleApp
from gridtui.core.events import Event, EventKind
from gridtui.core.plan import JobKind
from gridtui.core.reporting import views
from gridtui.core.schedules.calendar import BusinessCalendar
from gridtui.core.states import (
    PENDING_STATES,
    TERMINAL_STATES,
    UNSUCCESSFUL_STATES,
    ConnectionState,
    JobState,
    SubjobState,
)
from gridtui.core.usage import NodeUsage
from gridtui.errors import EngineUnavailableError
from gridtui.protocol import responses
from gridtui.state_directory import StateDirectory

FIXED_TIME = datetime(2027, 1, 15, 2, 30, tzinfo=UTC).timestamp()
DEFAULT_CONFIG_TEXT = """\
[defaults]
queue = "main"
cancel_wait_time = 15
[queues.main]
nodes = ["node[1-4]"]
retries = 1
"""
SAMPLE_OUTPUT = b"\x1b[1mSTORE003\x1b[0m (south): 4,512 receipts a day\n" + b"".join(
    b"%s  \x1b[32m%10.2f\x1b[0m  mean 24.%d1\n" % (day, 110210.5 + 977.31 * n, n)
    for n, day in enumerate([b"Mon", b"Tue"])
)
SAMPLE_ERROR_OUTPUT = b"\x1b[31merror:\x1b[0m table receipts_south is locked\n"


def build_subjob_row(job_id, index, state, name=None, step_index=0, **overrides):
    """Return a SubjobView whose node and timestamps are consistent with `state`."""
    name = name or f"STORE{index + 1:03}"
    has_started = state not in PENDING_STATES and state is not SubjobState.SKIPPED
    has_ended = has_started and state in TERMINAL_STATES
    started_at = FIXED_TIME - 400 + index * 5 if has_ended else FIXED_TIME - 20 + index % 12
    row = views.SubjobView(
        step_index=step_index,
        index=index,
        id=f"{job_id}.{name}",
        name=name,
        state=state,
        reason="",
        node_name=f"node{index % 4 + 1}" if has_started else None,
        attempt_count=int(has_started),
        exit_status=0 if state is SubjobState.SUCCEEDED else None,
        signal_number=None,
        started_at=started_at if has_started else None,
        ended_at=started_at + 31 + index % 9 if has_ended else None,
        kill_at=None,
    )
    return structs.replace(row, **overrides)


def build_sales_rows():
    """Return the 240 subjobs of job 4, of which three have failed and one has timed out."""
    states = [SubjobState.SUCCEEDED] * 70 + [SubjobState.RUNNING] * 10 + [SubjobState.QUEUED] * 160
    rows = [build_subjob_row(4, index, state) for index, state in enumerate(states)]
    for index in (2, 6, 14):
        rows[index] = build_subjob_row(
            4, index, SubjobState.FAILED, reason="exit status 3", exit_status=3, attempt_count=2
        )
    rows[4] = build_subjob_row(
        4, 4, SubjobState.TIMED_OUT, reason="Time limit exceeded", exit_status=143
    )
    return rows


def _build_node_view(number, **overrides):
    view = views.NodeView(
        name=f"node{number}",
        host=f"db{number}.example.org",
        connection_state=ConnectionState.UP,
        reason="",
        drain_reason="",
        slot_count=4,
        used_slot_count=4,
        load_average=3.2,
        queue_names=["main"],
        recent_failures=[],
        memory_bytes=64 << 30,
        used_memory_bytes=(6 * number) << 30,
        gpu_holders={"0": "7.DATA0001", "1": None} if number == 1 else {},
        usage=NodeUsage(
            used_memory_bytes=(15 * number) << 30,
            total_memory_bytes=64 << 30,
            cpu_history=tuple(100 - 15 * number - index * 7 % 30 for index in range(30)),
            memory_history=tuple(round(23.4 * number * (index + 1) / 30) for index in range(30)),
        ),
    )
    return structs.replace(view, **overrides)


def _build_event(event_id, age_seconds, kind, job_id, subject, text, **fields):
    occurred_at = FIXED_TIME - age_seconds
    return Event(event_id, occurred_at, kind, job_id=job_id, subject=subject, text=text, **fields)


class FakeResponseStream:
    """A watch's stream, which yields or raises each item that is put into `messages`."""

    def __init__(self, request, snapshot):
        self.request = request
        self.messages = queue.Queue()
        self.messages.put(snapshot)

    def __iter__(self):
        for message in iter(self.messages.get, None):
            if isinstance(message, Exception):
                raise message
            yield message

    def close(self):
        self.messages.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class FakeEngine:
    """Replaces EngineClient. Requests that would change state are added to `recorded_requests`."""

    def __init__(self, directory, *, config=DEFAULT_CONFIG_TEXT):
        self.shared_socket_path = None
        self.state_directory = StateDirectory(
            directory / "state", directory / "config.toml", directory / "site.toml"
        )
        self.state_directory.user_config_path.write_text(config)
        self.recorded_requests = []
        self.streams = []
        self.is_stopped = False
        self.outputs_by_stream = {}
        self.output = SAMPLE_OUTPUT + SAMPLE_ERROR_OUTPUT
        self.job_names = {1: "checksum", 2: "backup", 3: "stubborn", 4: "sales"}
        failed_row = build_subjob_row(
            2, 0, SubjobState.FAILED, "backup", reason="exit status 1", exit_status=1
        )
        cancelling_row = build_subjob_row(
            3, 3, SubjobState.CANCELLING, "stubborn", kill_at=FIXED_TIME + 27
        )
        self.rows_by_job = {
            1: [build_subjob_row(1, 0, SubjobState.SUCCEEDED, "checksum")],
            2: [failed_row],
            3: [structs.replace(cancelling_row, index=0)],
            4: build_sales_rows(),
        }
        self.node_views = [
            _build_node_view(1, recent_failures=["4.STORE005: Time limit exceeded"]),
            _build_node_view(2, used_slot_count=3, load_average=2.4),
            _build_node_view(3, used_slot_count=2, recent_failures=["4.STORE003: exit status 3"]),
            _build_node_view(
                4, used_slot_count=2, load_average=0.9, drain_reason="alice: disk swap"
            ),
            _build_node_view(
                5,
                connection_state=ConnectionState.DOWN,
                reason='its host key is not known. Run "gridtui nodes login node5" to accept it.',
                used_slot_count=0,
                load_average=None,
                usage=None,
            ),
        ]
        self.event_views = [
            _build_event(1, 410, EventKind.SUBMIT, 4, "4", "sales: 240 subjobs", operator="alice"),
            _build_event(2, 300, EventKind.HOOK, 4, "4.STORE007", "post_exec: exit status 2"),
            _build_event(3, 200, EventKind.NODE, None, "node5", "down: its host key is not known"),
            _build_event(
                4, 90, EventKind.DRAIN, None, "node4", "drained", operator="alice", note="disk swap"
            ),
            _build_event(
                5, 3, EventKind.CANCEL, 3, "3", "1 subjob", operator="bob", note="wrong month"
            ),
        ]

    def create_console(self, **options):
        """Return a ConsoleApp that uses this engine and the clock FIXED_TIME."""
        return ConsoleApp(self, self, clock=lambda: FIXED_TIME, **options)

    def build_job_view(self, job_id):
        """Return the JobView that summarises `rows_by_job[job_id]`."""
        counts = Counter(row.state for row in self.rows_by_job[job_id])
        is_task = counts.total() == 1
        started_at = FIXED_TIME - 900 + job_id * 125
        return views.JobView(
            id=job_id,
            name=self.job_names[job_id],
            kind=JobKind.TASK if is_task else JobKind.GRID,
            state=JobState(next(iter(counts))) if is_task else JobState.RUNNING,
            exit_code=None,
            reason="",
            queue="main",
            priority=10,
            operator="alice",
            submitted_at=started_at - 1,
            started_at=started_at,
            ended_at=started_at + 42 if set(counts) <= TERMINAL_STATES else None,
            state_counts=dict(counts),
            remaining_seconds=None if is_task else 905,
        )

    def publish_changes(self, **fields):
        """Send a WatchUpdate with `fields` to every watch."""
        for stream in self.streams:
            stream.messages.put(responses.WatchUpdate(**fields))

    def update_rows(self, job_id, *rows):
        """Replace the job's subjobs that have the ids of `rows`, and notify every watch."""
        new_rows = {row.id: row for row in rows}
        self.rows_by_job[job_id] = [new_rows.get(row.id, row) for row in self.rows_by_job[job_id]]
        for stream in self.streams:
            subjobs = {job_id: list(rows)} if job_id in stream.request.detailed_job_ids else {}
            update = responses.WatchUpdate([self.build_job_view(job_id)], subjobs_by_job=subjobs)
            stream.messages.put(update)

    def simulate_stop(self):
        """Disconnect every watch, and reject new ones until `get_engine_status` is called."""
        self.is_stopped = True
        for stream in self.streams:
            stream.messages.put(EngineUnavailableError("stopped"))

    # The remaining methods implement EngineClient.

    def watch_changes(self, request):
        if self.is_stopped:
            raise EngineUnavailableError("stopped")
        snapshot = responses.WatchUpdate(
            jobs=[self.build_job_view(job_id) for job_id in self.rows_by_job],
            subjobs_by_job={job: self.rows_by_job[job] for job in request.detailed_job_ids},
            nodes=self.node_views,
        )
        stream = FakeResponseStream(request, snapshot)
        self.streams.append(stream)
        return stream

    def get_engine_status(self):
        self.is_stopped = False

    def get_job(self, job_id):
        rows = self.rows_by_job[int(job_id)]
        rows_by_cause = {}
        for row in rows:
            if row.state in UNSUCCESSFUL_STATES:
                rows_by_cause.setdefault((row.state, row.reason), []).append(row)
        failure_groups = [
            views.FailureGroup(
                state=state,
                reason=reason,
                subjob_count=len(group),
                example_ids=[row.id for row in group[:5]],
                node_names=sorted({row.node_name for row in group}),
            )
            for (state, reason), group in rows_by_cause.items()
        ]
        steps = [
            views.StepView(index, f"step{index + 1}", "work", ("./total.sh",), "/data", {}, {})
            for index in sorted({row.step_index for row in rows})
        ]
        job = self.build_job_view(int(job_id))
        return views.JobDetailView(
            job, steps, failure_groups, settings=Settings(), flow_source="", node_names=[]
        )

    def inspect_subjobs(self, *subjob_ids, attempt=None):
        rows_by_id = {row.id: row for rows in self.rows_by_job.values() for row in rows}
        return [_build_attempt_detail(rows_by_id[subjob_id], attempt) for subjob_id in subjob_ids]

    def read_output(self, request):
        data = self.outputs_by_stream.get(request.stream, self.output)
        start = max(0, len(data) + request.offset) if request.offset < 0 else request.offset
        return responses.OutputChunk(
            data=data[start : start + request.max_bytes],
            offset=start,
            file_size_bytes=len(data),
            inode=1,
            attempt_number=1,
            is_live=self.inspect_subjobs(request.target_id)[0].subjob.state not in TERMINAL_STATES,
        )

    def list_events(self, request):
        return self.event_views

    def check_nodes(self, request):
        self.recorded_requests.append(request)
        return [
            responses.NodeCheckResult(name, "python", is_ok=True, text="Python 3.6.8")
            for name in request.node_names
        ]

    def answer_prompt(self, prompt_id, text):
        self.recorded_requests.append((prompt_id, text))

    def list_schedules(self):
        calendar = BusinessCalendar("0 2 * * *", "Asia/Tokyo", 5 * 3600, frozenset({5, 6}))
        close = responses.ScheduleView(
            name="close",
            path="/srv/batch/close.toml",
            calendar=calendar,
            is_paused=False,
            is_waiting=False,
            next_run=next(calendar.iter_occurrences(FIXED_TIME)),
            last_job_id=1,
            last_job_state=JobState.SUCCEEDED,
            last_omission="",
        )
        omission = "missed the run of Monday: the engine was not running"
        return [
            close,
            structs.replace(
                close, name="purge", is_paused=True, next_run=None, last_omission=omission
            ),
        ]

    def run_operation(self, request):
        self.recorded_requests.append(request)
        return responses.CommitResponse("Done.")

    def submit_job(self, plan, supersede):
        self.recorded_requests.append(plan)
        return responses.CommitResponse("Submitted job 3.", [3])


def _build_attempt_detail(row, attempt):
    variables = {"id": row.id, "task": "./total.sh", "node": row.node_name or "", "pid": "4182"}
    variables |= {"dir": "/data", "out": f"/data/gridtui-4/{row.name}.out", "np": "1"}
    timeline = []
    report = ""
    if row.started_at:
        timeline.append(("pre_exec", row.started_at - 1, "status 0"))
        timeline.append(("command", row.started_at, "started"))
    if row.ended_at:
        timeline.append(("ended", row.ended_at, f"status {row.exit_status}"))
        report = f"Task: ./total.sh\nNodes: {row.node_name}\nExit code: {row.exit_status}\n"
        report += f"Attempt: {attempt or row.attempt_count}\n"
    explanation = "every slot on node[1-4] is in use"
    return responses.AttemptDetailView(
        row, explanation, variables=variables, timeline=timeline, report=report
    )
