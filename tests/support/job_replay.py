"""Replays seeded jobs through the core, and compares the predicted time left with the true one."""

from heapq import heappop, heappush
from random import Random
from statistics import fmean
from typing import NamedTuple

from gridtui.core.model import AttemptOutcome
from gridtui.core.monitoring.time_left import predict_job
from gridtui.core.states import LIVE_STATES, PENDING_STATES, SUCCESSFUL_STATES
from gridtui.core.usage import StepHistory
from gridtui.runner.shared.protocol import EndReason
from tests.support.core_simulator import CoreSimulator

CHECKPOINTS = (0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)
"""The parts of a job's true duration at which its time left is predicted."""
_NODE_NAMES = ("a", "b", "c", "d")
_SIZE_SIGMA = 1.0


class Scenario(NamedTuple):
    """A grid job on four nodes of four slots."""

    subjob_count: int
    step_factors: tuple[float, ...] = (1,)
    """The relative length of each step."""
    is_pinned: bool = False
    is_ascending: bool = False
    """Whether the longest subjobs come last."""


SCENARIOS = {
    "one step": Scenario(200),
    "longest last": Scenario(200, is_ascending=True),
    "three steps": Scenario(80, step_factors=(1, 4, 0.5)),
    "pinned to nodes": Scenario(120, is_pinned=True),
}


class Prediction(NamedTuple):
    """The true and the predicted seconds left at one checkpoint."""

    total_seconds: float
    true_seconds: float
    predicted_seconds: float | None
    throughput_seconds: float
    """elapsed / done * left, for comparison."""


def finish_computation(computation):
    """Run a generator to its end, and return its result."""
    try:
        while True:
            next(computation)
    except StopIteration as stop:
        return stop.value


def update_forecast(simulator, job, history=None):
    """Do for `job` what the engine's Forecaster does, and return the predicted seconds left."""
    state, now = simulator.state, simulator.now
    forecast = finish_computation(predict_job(state, job, history or {}, now))
    simulator.scheduler.handle_forecast(now, job, forecast, state.get_live_attempts(job))
    simulator.run_iteration()
    return forecast.ends_at and forecast.ends_at - now


def build_step_history(seconds_by_name):
    return StepHistory(seconds_by_name, sum(seconds_by_name.values()), 0)


def replay_scenario(scenario, seed, noise=0.05):
    """Return a Prediction for each checkpoint of a job that has one earlier run.

    Subjob sizes are log-normal, so the longest is about 15 times the median. Each run multiplies
    each size by its own log-normal `noise`, and the second takes 0.6 to 1.6 times as long.
    """
    random = Random(seed)
    sizes = [60 * random.lognormvariate(0, _SIZE_SIGMA) for _ in range(scenario.subjob_count)]
    if scenario.is_ascending:
        sizes.sort()

    def draw_durations(slowdown):
        return {
            f"step{number}": {
                f"D{index}": slowdown * factor * size * random.lognormvariate(0, noise)
                for index, size in enumerate(sizes)
            }
            for number, factor in enumerate(scenario.step_factors)
        }

    history = {name: build_step_history(times) for name, times in draw_durations(1).items()}
    durations = draw_durations(random.uniform(0.6, 1.6))
    total_seconds = _run_job(scenario, durations, [], lambda *_: None)
    predictions = []

    def predict_time_left(simulator, job):
        elapsed_seconds = simulator.now - job.status.started_at
        done_count, live_count, pending_count = (
            sum(job.state_counts[state] for state in states)
            for states in (SUCCESSFUL_STATES, LIVE_STATES, PENDING_STATES)
        )
        prediction = Prediction(
            total_seconds=total_seconds,
            true_seconds=total_seconds - elapsed_seconds,
            predicted_seconds=update_forecast(simulator, job, history),
            throughput_seconds=elapsed_seconds / done_count * (pending_count + live_count / 2),
        )
        predictions.append(prediction)

    _run_job(scenario, durations, [total_seconds * part for part in CHECKPOINTS], predict_time_left)
    return predictions


def compute_mean_error(predictions, field_name):
    """Return the mean error of one estimate of `predictions`, relative to the true time left."""
    return fmean(abs(getattr(item, field_name) / item.true_seconds - 1) for item in predictions)


def _run_job(scenario, durations, checkpoint_offsets, on_checkpoint):
    """Run the job to its end with `durations`, and return its duration."""
    simulator = CoreSimulator(dict.fromkeys(_NODE_NAMES, 4))
    lines = [
        f"D{index},,,{_NODE_NAMES[index % 4] if scenario.is_pinned else '*'}"
        for index in range(scenario.subjob_count)
    ]
    job = simulator.submit_grid(f"*={','.join(_NODE_NAMES)}", *lines, steps=tuple(durations))
    started_at = simulator.now
    events = [(started_at + offset, 0, None) for offset in checkpoint_offsets]
    while job.status.ended_at is None:
        for attempt in simulator.launched_attempts:
            seconds = durations[attempt.subjob.step.name][attempt.subjob.name]
            heappush(events, (simulator.now + seconds, attempt.id, attempt))
        simulator.launched_attempts.clear()
        now, _, attempt = heappop(events)
        simulator.scheduler.advance_time(now)
        if attempt is None:
            on_checkpoint(simulator, job)
            continue
        outcome = AttemptOutcome(
            end_reason=EndReason.EXITED,
            exit_status=0,
            started_at=attempt.started_at,
            elapsed_seconds=now - attempt.started_at,
        )
        simulator.scheduler.handle_attempt_ended(now, attempt, outcome)
        simulator.run_iteration()
    return simulator.now - started_at
