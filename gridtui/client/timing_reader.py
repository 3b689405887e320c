"""Reads a job's timings from the engine, and computes its statistics."""

from gridtui.client.api import EngineClient
from gridtui.core.timing.attempt_table import AttemptTable, TimingChunk, join_chunks
from gridtui.core.timing.job_stats import JobAnalysis, JobStats
from gridtui.core.timing.job_timings import JobTimings
from gridtui.errors import EngineUnavailableError, InvalidInputError
from gridtui.protocol.requests import GetTimingsRequest


class TimingReader:
    """Follows one job. Each read transfers only the attempts that are new or still live."""

    def __init__(self, client: EngineClient, target_id: str) -> None:
        self._client = client
        self._target_id = target_id
        self._ended_chunks: list[TimingChunk] = []
        self._position = 0

    def read_timings(self) -> JobTimings:
        request = GetTimingsRequest(self._target_id, self._position)
        for page in self._client.iter_timing_pages(request):
            chunk = TimingChunk(page.data[: page.label_offset], page.data[page.label_offset :])
            if page.outline:
                table = AttemptTable(join_chunks([*self._ended_chunks, chunk]))
                return JobTimings(page.outline, table)
            if chunk.numbers:
                self._ended_chunks.append(chunk)
                self._position = page.position
        raise EngineUnavailableError("The engine's response ended before the job's outline.")


def read_earlier_analysis(client: EngineClient, timings: JobTimings) -> JobAnalysis | None:
    """Return the analysis of the previous job with the same name, if there is one."""
    if (job_id := timings.outline.previous_job_id) is None:
        return None
    try:
        return JobAnalysis(TimingReader(client, str(job_id)).read_timings())
    except InvalidInputError:
        return None  # It has been forgotten meanwhile, or cannot be loaded.


def read_job_stats(client: EngineClient, target_id: str, against_id: str | None = None) -> JobStats:
    """Return a job's statistics, compared with job `against_id` or else the previous run."""
    timings = TimingReader(client, target_id).read_timings()
    if against_id is None:
        earlier = read_earlier_analysis(client, timings)
    else:
        earlier = JobAnalysis(TimingReader(client, against_id).read_timings())
    return JobAnalysis(timings).build_stats(earlier)
