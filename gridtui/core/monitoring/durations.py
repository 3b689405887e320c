"""Predicts each subjob's running time, from earlier jobs and from this job's finished subjobs."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, batched
from math import exp, log
from random import Random
from statistics import NormalDist, fmean

from gridtui.core.model import Attempt, Step, Subjob
from gridtui.core.plan import StepRole
from gridtui.core.states import SUCCESSFUL_STATES, TERMINAL_STATES, SubjobState
from gridtui.core.subjob_ranges import freeze_ranges
from gridtui.core.usage import StepHistory, StepNorms

SUBJOBS_PER_SLICE = 2000
"""How many subjobs a generator visits before it yields control to its caller."""
_NO_HISTORY = StepHistory({}, 0, 0)
_MAX_SAMPLE_COUNT = 2000
_MIN_FINISHED_FOR_ESTIMATE = 3
_MIN_FINISHED_FOR_MEDIAN = 5
# The weight of a slowdown's prior: a fraction of the job's usual time, or a count of subjobs.
_JOB_PRIOR_FRACTION = 0.02
_STEP_PRIOR_SUBJOB_COUNT = 2
# Limits the effect of a hung subjob on the slowdown of the others.
_MAX_RUNNING_SLOWDOWN = 4
_OVERRUN_FACTOR = 1.15
"""The expected total time over the elapsed time, once that exceeds every finished subjob's."""
_PRIOR_NOISE = 0.15
"""The standard deviation of log(actual / usual time), before any subjob has finished."""
_MAX_DEVIATION_COUNT = 3
_MIN_RATIO = 0.01
_NORMAL = NormalDist()
_SHORT_SUBJOB_SECONDS = 1.0
_RATE_WINDOW_SECONDS = 10.0
_MIN_FINISHED_FOR_RATE = 20


class StepDurations:
    """The subjobs of one step at one time, and the running times that they are expected to need."""

    def __init__(self, step: Step, history: StepHistory | None, now: float) -> None:
        self.step = step
        self.history = history or _NO_HISTORY
        self.pending_subjobs: list[Subjob] = []
        self.running_attempts: list[Attempt] = []
        self.slowdown = 1.0
        self.default_seconds: float | None = None
        """For a subjob with no history of its own. None if there is no data to estimate it from."""
        self.end_rate: float | None = None
        """Ends per second. It is set only for subjobs so short that dispatching limits them."""
        self._now = now
        self._finished_seconds: list[float] = []
        """A sorted sample."""
        self._cumulative_seconds = [0.0]
        self._compared_seconds = self._usual_seconds = 0.0
        self._noise = _PRIOR_NOISE

    def scan_subjobs(self) -> Iterator[None]:
        """Sort the step's subjobs into pending, running and finished ones."""
        finished: list[Attempt] = []
        for subjobs in batched(freeze_ranges(self.step.subjobs), SUBJOBS_PER_SLICE, strict=False):
            for subjob in subjobs:
                state, attempt = subjob.state, subjob.latest_attempt
                if state in TERMINAL_STATES:
                    if state in SUCCESSFUL_STATES and attempt and attempt.started_at:
                        finished.append(attempt)
                elif attempt and attempt.ended_at is None and state is not SubjobState.QUEUED:
                    self.running_attempts.append(attempt)
                else:
                    self.pending_subjobs.append(subjob)
            yield
        if finished:
            self._measure_finished_attempts(finished)

    def _measure_finished_attempts(self, attempts: list[Attempt]) -> None:
        is_large = len(attempts) > _MAX_SAMPLE_COUNT
        sample = Random(0).sample(attempts, _MAX_SAMPLE_COUNT) if is_large else attempts
        weight = len(attempts) / len(sample)
        log_ratios = []
        for attempt in sample:
            seconds = attempt.get_running_seconds(self._now)
            self._finished_seconds.append(seconds)
            if usual_seconds := self.history.seconds_by_name.get(attempt.subjob.name):
                self._compared_seconds += weight * seconds
                self._usual_seconds += weight * usual_seconds
                log_ratios.append(log(max(seconds / usual_seconds, _MIN_RATIO)))
        if log_ratios:
            mean = fmean(log_ratios)
            squares = sum((value - mean) ** 2 for value in log_ratios)
            self._noise = ((squares + _PRIOR_NOISE**2) / len(log_ratios)) ** 0.5
        self._finished_seconds.sort()
        self._cumulative_seconds = list(accumulate(self._finished_seconds, initial=0.0))
        if self._cumulative_seconds[-1] < _SHORT_SUBJOB_SECONDS * len(sample):
            since = self._now - _RATE_WINDOW_SECONDS
            start_times = [at for item in sample if (at := item.started_at or 0) > since]
            if len(start_times) >= _MIN_FINISHED_FOR_RATE and min(start_times) < self._now:
                self.end_rate = weight * len(start_times) / (self._now - min(start_times))

    @property
    def _finished_slowdown(self) -> float:
        """The slowdown that the finished subjobs alone show, which no straggler can raise."""
        return self._compared_seconds / self._usual_seconds if self._usual_seconds else 1

    def compare_with_history(self, slowdown: float) -> tuple[float, float]:
        """Return the actual and the usual running time of the subjobs that show the step's speed.

        A running subjob counts once it has taken longer than `slowdown` times its usual time.
        """
        max_slowdown = _MAX_RUNNING_SLOWDOWN * max(1, self._finished_slowdown)
        actual_total, usual_total = self._compared_seconds, self._usual_seconds
        for attempt in self.running_attempts:
            if usual_seconds := self.history.seconds_by_name.get(attempt.subjob.name):
                seconds = attempt.get_running_seconds(self._now)
                if seconds > slowdown * usual_seconds:
                    actual_total += min(seconds, max_slowdown * usual_seconds)
                    usual_total += usual_seconds
        return actual_total, usual_total

    def estimate_slowdown(self, job_slowdown: float) -> None:
        """Set `slowdown`, and `default_seconds` if the step has history or finished subjobs."""
        if usual_count := len(self.history.seconds_by_name):
            mean_seconds = self.history.total_seconds / usual_count
            prior_seconds = _STEP_PRIOR_SUBJOB_COUNT * mean_seconds
            actual_seconds, usual_seconds = self.compare_with_history(job_slowdown)
            self.slowdown = (actual_seconds + job_slowdown * prior_seconds) / (
                usual_seconds + prior_seconds
            )
            self.default_seconds = self.slowdown * mean_seconds
        if len(self._finished_seconds) >= _MIN_FINISHED_FOR_ESTIMATE:
            # Short subjobs finish first, so the mean must include those that still run.
            totals = [self._predict_from_peers(attempt) for attempt in self.running_attempts]
            is_sample = len(self._finished_seconds) == _MAX_SAMPLE_COUNT
            self.default_seconds = fmean(self._finished_seconds + ([] if is_sample else totals))

    def _predict_from_peers(self, attempt: Attempt) -> float:
        """Return the mean time of the finished subjobs that ran longer than `attempt` has."""
        seconds = attempt.get_running_seconds(self._now)
        index = bisect_right(self._finished_seconds, seconds)
        if longer_count := len(self._finished_seconds) - index:
            return (self._cumulative_seconds[-1] - self._cumulative_seconds[index]) / longer_count
        return _OVERRUN_FACTOR * seconds

    def predict_seconds(self, subjob: Subjob) -> float:
        """Return the expected running time of `subjob`. `default_seconds` must be set."""
        usual_seconds = self.history.seconds_by_name.get(subjob.name)
        return self.slowdown * usual_seconds if usual_seconds else self.default_seconds or 0

    def predict_remaining_seconds(self, attempt: Attempt) -> float:
        """Return how much longer one of `running_attempts` is expected to run."""
        seconds = attempt.get_running_seconds(self._now)
        has_peers = len(self._finished_seconds) >= _MIN_FINISHED_FOR_ESTIMATE
        if has_peers and attempt.subjob.name not in self.history.seconds_by_name:
            return self._predict_from_peers(attempt) - seconds
        predicted_seconds = self.predict_seconds(attempt.subjob)
        if not (seconds and predicted_seconds):
            return predicted_seconds
        # The median of a log-normal time, given that it exceeds `seconds`.
        deviation_count = log(seconds / predicted_seconds) / self._noise
        if deviation_count > _MAX_DEVIATION_COUNT:
            return (seconds - predicted_seconds) / 2
        quantile = (1 + _NORMAL.cdf(deviation_count)) / 2
        return predicted_seconds * exp(self._noise * _NORMAL.inv_cdf(quantile)) - seconds

    def build_norms(self) -> StepNorms:
        seconds = self._finished_seconds
        has_median = len(seconds) >= _MIN_FINISHED_FOR_MEDIAN
        return StepNorms(
            usual_seconds_by_name=self.history.seconds_by_name,
            slowdown=self._finished_slowdown,
            median_seconds=seconds[len(seconds) // 2] if has_median else None,
            long_seconds=seconds[len(seconds) * 9 // 10] if has_median else 0,
        )


def estimate_step_durations(steps: list[StepDurations]) -> None:
    """Set `slowdown` and `default_seconds` of one job's `steps`, after their `scan_subjobs`.

    A step with no history and too few finished subjobs gets the mean of the other steps.
    """
    prior_seconds = _JOB_PRIOR_FRACTION * sum(
        durations.history.total_seconds for durations in steps
    )
    slowdown = 1.0
    # The second pass selects the running subjobs by the slowdown that the first has found.
    for _ in range(2 if prior_seconds else 0):
        totals = [durations.compare_with_history(slowdown) for durations in steps]
        actual_seconds, usual_seconds = map(sum, zip(*totals, strict=True))
        slowdown = (actual_seconds + prior_seconds) / (usual_seconds + prior_seconds)
    for durations in steps:
        durations.estimate_slowdown(slowdown)
    # A flow's orders are unrelated programs, but the steps of a grid or an array share their data.
    multi_subjob_steps = [durations for durations in steps if durations.step.subjob_count > 1]
    known_seconds = [
        durations.default_seconds for durations in multi_subjob_steps if durations.default_seconds
    ]
    for durations in steps:
        if durations.default_seconds is None:
            if durations.step.plan.role is StepRole.END:
                durations.default_seconds = 0
            elif known_seconds and durations.step.subjob_count > 1:
                durations.default_seconds = fmean(known_seconds)
