"""Divides the height of the Jobs screen among its panels."""

from typing import NamedTuple

_BORDER_HEIGHT = 2
_TABLE_FRAME_HEIGHT = 3
"""The rows of a table's two borders and its column titles."""
_MIN_SUBJOB_ROWS = 3
_MIN_OUTPUT_HEIGHT = 5


class PanelContents(NamedTuple):
    """The number of rows that each panel has to show. 0 hides the map, failures or output."""

    job_count: int
    active_job_count: int
    map_row_count: int
    cause_count: int
    subjob_row_count: int
    output_line_count: int


class PanelHeights(NamedTuple):
    """The height of each panel, or 0 if it is hidden. The subjob table takes the rest."""

    jobs: int
    map: int
    causes: int
    output: int


def compute_panel_heights(
    contents: PanelContents, height: int, *, is_wide: bool, is_tall: bool, prefers_jobs: bool
) -> PanelHeights:
    """Give each panel the rows that its content needs, as far as `height` allows.

    Args:
        contents: What the panels have to show.
        height: The rows between the screen's bars.
        is_wide: The map and the failures are side by side, and not one above the other.
        is_tall: There is room for output even if the subjob table has to scroll.
        prefers_jobs: The job table takes all the rows that it can use, as for the history.
    """
    max_row_count = 5 if is_tall else 3
    cause_row_count = min(contents.cause_count, max_row_count)
    map_row_count = min(contents.map_row_count, max_row_count)
    if is_wide and cause_row_count and map_row_count:
        map_row_count = cause_row_count = max(map_row_count, cause_row_count)
    elif not (is_wide or is_tall) and (cause_row_count or contents.active_job_count > 4):
        map_row_count = min(map_row_count, 1)
    map_height = map_row_count and map_row_count + _BORDER_HEIGHT
    causes_height = cause_row_count and cause_row_count + _BORDER_HEIGHT
    overview_height = max(map_height, causes_height) if is_wide else map_height + causes_height
    free_row_count = height - overview_height - 2 * _TABLE_FRAME_HEIGHT

    max_job_rows = free_row_count - min(contents.subjob_row_count, _MIN_SUBJOB_ROWS)
    job_row_count = contents.job_count
    if not prefers_jobs:
        # The row after the active jobs is for the cursor, when that is on an ended job.
        job_row_count = min(job_row_count, max(8 if is_tall else 3, contents.active_job_count + 1))
    job_row_count = max(1, min(job_row_count, max_job_rows))
    free_row_count -= job_row_count

    output_height = 0
    if contents.output_line_count:
        output_height = free_row_count - max(contents.subjob_row_count, 1)
        if is_tall:
            needed_height = min(contents.output_line_count + _BORDER_HEIGHT, height // 4)
            available_height = free_row_count - _MIN_SUBJOB_ROWS
            output_height = max(output_height, min(needed_height, available_height))
        if output_height < (_BORDER_HEIGHT + 1 if is_tall else _MIN_OUTPUT_HEIGHT):
            output_height = 0
    return PanelHeights(
        jobs=job_row_count + _TABLE_FRAME_HEIGHT,
        map=map_height,
        causes=causes_height,
        output=output_height,
    )
