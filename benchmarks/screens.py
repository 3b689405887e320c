"""Response time of every console screen in a pseudo-terminal, at a typical size and at 10 times.

SCALE_DIVISOR in the environment divides the sizes, to try the benchmark quickly.
"""

import statistics
import time
from collections.abc import Callable

from benchmarks.commands import SCALE_DIVISOR, add_schedules
from benchmarks.console import open_console, read_output_for
from benchmarks.editor import BACKSPACE, wait_until_idle
from benchmarks.flow import SHAPES, write_flow
from benchmarks.measurement import open_local_environment, report_row, wait_for_job
from gridtui.config.settings import Settings
from gridtui.console.screens.editor.analysis import MAX_LIVE_CHECK_BYTES
from gridtui.console.screens.flow.text_area import MAX_TEXT_LENGTH
from gridtui.core.plan import JobKind, JobPlan, StepPlan
from tests.support.cli_environment import CliEnvironment
from tests.support.pseudo_terminal import PseudoTerminal

JOB_COUNT = 200 // SCALE_DIVISOR
SUBJOB_COUNT = 4000 // SCALE_DIVISOR
ORDER_COUNT = 200 // SCALE_DIVISOR
NODE_COUNT = 12
SCHEDULE_COUNT = 5
RUNNING_SUBJOB_COUNT = 12
ROUND_COUNT = 3
IDLE_SECONDS = 0.25
ESCAPE = "\x1b"
DRY_RUN = "\x12"


def create_history(cli_env: CliEnvironment, scale: int) -> tuple[str, str]:
    """Run many small jobs, a flow and an array in which a tenth of the tasks fail.

    Return the job IDs of the flow and the array.
    """
    nodes = {f"n[1-{NODE_COUNT * scale}]": {"transport": "local", "slots": 1}}
    nodes["wide"] = {"transport": "local", "slots": RUNNING_SUBJOB_COUNT * scale}
    cli_env.write_config(nodes=nodes)
    add_schedules(cli_env, SCHEDULE_COUNT * scale)
    settings = Settings(out=None, rep=None)
    step = StepPlan("main", settings, ("/bin/true",), str(cli_env.work_directory), subjob_count=1)
    for _ in range(JOB_COUNT * scale):
        cli_env.client.submit_job(
            JobPlan(JobKind.ARRAY, "past", settings, (step,), str(cli_env.work_directory))
        )
    flow_id = cli_env.submit_detached(
        "flow", write_flow(cli_env, SHAPES["transfers"], ORDER_COUNT * scale)
    )
    wait_for_job(cli_env, flow_id)
    script = cli_env.write_script("tenth.sh", "case $GRIDTUI_INDEX in *7) echo ERROR; exit 3; esac")
    array_id = cli_env.submit_detached("array", "--local", "--count", SUBJOB_COUNT * scale, script)
    wait_for_job(cli_env, array_id, expected_exit_code=1)
    return flow_id, array_id


def build_steps(
    cli_env: CliEnvironment, scale: int, flow_id: str, array_id: str
) -> list[tuple[str, str, str]]:
    """Return the label, keys and expected text of each step. Unlabelled steps are not reported."""
    subjob_count = SUBJOB_COUNT * scale
    failure_count = subjob_count // 10
    order_count = ORDER_COUNT * scale
    text = (cli_env.work_directory / "bench.flow").read_text()
    typing_steps = [
        ("", f"\x1b[200~{text}\x1b[201~", f"{order_count:,} orders"),
        ("flow: typing an error", "x", "not valid JSON"),
        ("flow: fixing the error", BACKSPACE, f"{order_count:,} orders"),
        ("", "\x1a" * 3, "side by side"),
    ]
    editing_steps = [
        ("editor: key press to updated diagnostics", ">", "1 error"),
        ("", "\x1a", "✔ valid"),
    ]
    return [
        ("queue: show a flow's subjobs", "j", f"Subjobs of {flow_id}"),
        ("queue: show an array's subjobs", "k", f"Subjobs of {array_id}"),
        ("timeline", "T", " on local"),
        ("timeline: zoom", "+", " on local"),
        ("timeline: next failure", "f", "✘ failed  on local"),
        ("timeline: a row for each node", "v", " on local"),
        ("stats", "i", "WALL TIME"),
        ("", ESCAPE, "Subjobs of"),
        ("", "\r/", "exit:3"),
        ("queue: search all outputs", "output:ERROR\r", f"{failure_count:,} of {subjob_count:,}"),
        ("", ESCAPE, "Subjobs of"),
        ("queue: sort dialog", "s", "Sort by"),
        ("", "time", "Sort by"),
        ("queue: sort", "\r", "TIME↓"),
        ("", "sdefault\r", "Subjobs of"),
        ("queue: note dialog", "M", "for the next shift"),
        ("", ESCAPE, "enter Open"),
        ("queue: filter failures", "f", f"{failure_count:,} of {subjob_count:,}"),
        ("queue: mark all", "*", f"{failure_count:,} marked"),
        ("queue: rerun confirmation", "r", f"Rerun {failure_count:,} subjobs?"),
        ("", ESCAPE, "enter Open"),
        ("subjob", "\r", "Timeline"),
        ("", ESCAPE, "Subjobs of"),
        ("", "p", "◆"),
        ("panes", "2", f"{array_id}.7"),
        ("nodes", "3", "slots in use"),
        ("events", "4", "SUBJECT"),
        ("events: key press", "j", "SUBJECT"),
        ("schedules", "6", "NEXT RUN"),
        ("schedules: key press", "j", "NEXT RUN"),
        ("settings", "5", "cancel_wait_time"),
        ("help", "?", "Close"),
        ("", ESCAPE, "cancel_wait_time"),
        ("palette", ":", "Find an action"),
        ("", ESCAPE, "cancel_wait_time"),
        ("", "1", "Subjobs of"),
        ("history", "H", f"{JOB_COUNT * scale + 2:,} ended"),
        ("history: key press", "j", f"Subjobs of {flow_id}"),
        ("flow: live tree", "t", "order1 "),
        ("flow: key press", "G", f"order{order_count - 1} "),
        ("", ESCAPE, "Subjobs of"),
        ("flow: empty screen", "F", "side by side"),
        *(typing_steps if len(text) <= MAX_TEXT_LENGTH else []),
        ("", ESCAPE, "Subjobs of"),
        ("submit form", "n", "Command"),
        ("", "\tbench.flow", "bench.flow"),
        ("submit form: a flow's dry run", DRY_RUN, "Dry run"),
        ("", ESCAPE, "Subjobs of"),
        ("", "ebench.flow", "Edit a file"),
        ("editor: open a flow", "\r", "✔ valid"),
        *(editing_steps if len(text) <= MAX_LIVE_CHECK_BYTES else []),
    ]


def build_running_steps(job_id: str) -> list[tuple[str, str, str]]:
    """Return steps as `build_steps` does, for a job with running and queued subjobs."""
    return [
        ("running job: a subjob's live usage", "\r\r", "Last output"),
        ("", ESCAPE, f"Subjobs of {job_id}"),
        ("", ESCAPE, f"Subjobs of {job_id}"),
        ("running job: signal dialog", "K", "USR1, HUP"),
        ("", ESCAPE, "enter Open"),
        ("running job: suspend dialog", "Z", "Yes, suspend"),
        ("", ESCAPE, "enter Open"),
        ("running job: move dialog", "m", "next usable node"),
        ("", ESCAPE, "enter Open"),
        ("running job: reload dialog", "R", "Yes, reload"),
        ("", ESCAPE, "enter Open"),
        ("running job: timeline", "T", " busy"),
        ("running job: stats", "i", "WALL TIME"),
        ("running job: nodes with graphs", "3", "slots in use"),
    ]


def time_step(terminal: PseudoTerminal, keys: str, expected_text: str) -> float:
    """Return the seconds from pressing `keys` to the last byte of the resulting output."""
    started_at = time.perf_counter()
    terminal.press_keys(keys)
    assert terminal.read_output(30), f"{keys!r} changed nothing"
    terminal.wait_for_text(expected_text)
    wait_until_idle(terminal, IDLE_SECONDS)
    return terminal.last_read_at - started_at


def time_running_step(terminal: PseudoTerminal, keys: str, expected_text: str) -> float:
    """Return the seconds until `expected_text` is displayed. A running job's output never ends."""
    started_at = time.perf_counter()
    terminal.press_and_wait(keys, expected_text)
    seconds = terminal.last_read_at - started_at
    read_output_for(terminal, IDLE_SECONDS)
    return seconds


def time_rounds(
    cli_env: CliEnvironment,
    initial_text: str,
    steps: list[tuple[str, str, str]],
    time_keys: Callable[[PseudoTerminal, str, str], float],
) -> dict[str, float]:
    """Return the median time of each labelled step. Each round has a new console."""
    rounds = []
    for _ in range(ROUND_COUNT):
        with open_console(cli_env, initial_text) as terminal:
            read_output_for(terminal, 1)
            rounds.append({label: time_keys(terminal, keys, text) for label, keys, text in steps})
    labels = filter(None, rounds[0])
    return {label: statistics.median(durations[label] for durations in rounds) for label in labels}


def time_all_steps(scale: int) -> dict[str, float]:
    with open_local_environment() as cli_env:
        flow_id, array_id = create_history(cli_env, scale)
        steps = build_steps(cli_env, scale, flow_id, array_id)
        durations = time_rounds(cli_env, f"Output of {array_id}", steps, time_step)
        options = "--nodes", "wide", "--param", f"n=1..{SUBJOB_COUNT * scale}"
        job_id = cli_env.submit_detached("sweep", *options, "--", "sleep", "600")
        steps = build_running_steps(job_id)
        return durations | time_rounds(cli_env, "LAST LINE", steps, time_running_step)


def main() -> None:
    typical_times = time_all_steps(1)
    large_times = time_all_steps(10)
    for label, elapsed in typical_times.items():
        large_text = f"{1000 * large_times[label]:.0f} ms" if label in large_times else "too long"
        report_row(label, f"{1000 * elapsed:.0f} ms, {large_text} at 10x")


if __name__ == "__main__":
    main()
