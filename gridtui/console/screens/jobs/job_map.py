"""The map of the states of one job's subjobs."""

import math
from itertools import batched, groupby

from textual import events
from textual.message import Message

from gridtui.console.screens.jobs.subjob_model import SubjobRowKey, SubjobTableModel
from gridtui.console.text import formatting
from gridtui.console.text.formatting import STATE_MARKERS, StyledLine, make_line
from gridtui.console.widgets.panel import Panel

_STATE_NAMES = list(STATE_MARKERS)
"""Indexed by severity rank."""
_BOUNDARY_MARKER = ("┊", "accent")
_MIN_CELLS_PER_SECTION = 4
"""With less room than this for each section, the map has no step boundaries."""


class _Row:
    """A row of the map. Each of `cells` has the positions in the job of consecutive subjobs.

    An empty cell is a step boundary. `gap` separates the cells.
    """

    def __init__(self, cells: list[range], gap: str) -> None:
        self.cells = cells
        self.cell_ranks: list[int | None] = []
        """The most severe rank in each cell, or None for a step boundary."""
        self._gap = gap
        self._offsets = range(cells[0].start, cells[-1].stop)
        self._subjob_ranks: bytes | None = None
        self._cursor_offset: int | None = None
        self._line: StyledLine | None = None

    def update_ranks(self, job_ranks: bytes) -> None:
        """Set `cell_ranks` from the severity rank of each of the job's subjobs."""
        ranks = job_ranks[self._offsets.start : self._offsets.stop]
        if ranks == self._subjob_ranks:
            return
        self._subjob_ranks = ranks
        self._line = None
        # Searching for each rank in descending order is several times faster than max().
        present_ranks = [rank for rank in reversed(range(len(_STATE_NAMES))) if rank in ranks]
        self.cell_ranks = [
            next(filter(job_ranks[cell.start : cell.stop].__contains__, present_ranks), None)
            for cell in self.cells
        ]

    def draw_line(self, cursor_offset: int) -> StyledLine:
        """Return the row's glyphs. The cell that contains `cursor_offset` is in reverse video."""
        offset = cursor_offset if cursor_offset in self._offsets else None
        if self._line is None or offset != self._cursor_offset:
            self._cursor_offset = offset
            self._line = self._build_line(cursor_offset)
        return self._line

    def _build_line(self, cursor_offset: int) -> StyledLine:
        cursor_flags = [cursor_offset in cell for cell in self.cells]
        line: StyledLine = []
        for (rank, has_cursor), run in groupby(zip(self.cell_ranks, cursor_flags, strict=True)):
            glyph, style_name = (
                _BOUNDARY_MARKER if rank is None else STATE_MARKERS[_STATE_NAMES[rank]]
            )
            if has_cursor:
                line += [(glyph, f"{style_name} reverse"), (self._gap, "")]
            else:
                line.append(((glyph + self._gap) * len(list(run)), style_name))
        last_text, last_style = line[-1]
        line[-1] = last_text.removesuffix(self._gap), last_style
        return line


class JobMap(Panel):
    """A grid with one cell for each subjob of a job, which shows the subjob's state.

    If the subjobs do not fit, each cell covers several and shows their most severe state. No cell
    spans a step boundary. The bottom border holds the legend.
    """

    class CellClicked(Message):
        """A map cell was clicked. `row_key` is the first subjob in the state that it shows."""

        def __init__(self, row_key: SubjobRowKey) -> None:
            super().__init__()
            self.row_key = row_key

    def __init__(self) -> None:
        super().__init__("Map", "map")
        self.model = SubjobTableModel()
        self.cursor_key: SubjobRowKey | None = None
        self._data_key: object = None
        self._layout_key: object = None
        self._subjob_ranks = b""
        self._rows: list[_Row] = []
        self._subjobs_per_cell = self._cell_width = 1

    def count_rows(self, subjob_count: int, width: int) -> int:
        """Return the rows that one cell for each subjob needs, if the content is `width` wide."""
        cell_count = subjob_count + len(self._list_sections()[1:])
        return math.ceil(cell_count / max(width, 1))

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        if (data_key := (self.model, self.model.version, width, height)) != self._data_key:
            self._data_key = data_key
            steps = self.model.steps
            self._subjob_ranks = b"".join(steps[index].severity_ranks for index in sorted(steps))
            self._arrange_rows(max(width, 1), max(height, 1))
            for row in self._rows:
                row.update_ranks(self._subjob_ranks)
            self.footer_note = self._format_legend(width - 2)
        scale = self._subjobs_per_cell
        self.header_note = make_line(f"{scale:,} per cell" if scale > 1 else None, "muted")
        cursor_offset = self._find_cursor_offset()
        return [row.draw_line(cursor_offset) for row in self._rows]

    def _format_legend(self, width: int) -> StyledLine:
        """Return the glyph and name of as many of the shown states as fit, most severe first."""
        ranks = set().union(*(row.cell_ranks for row in self._rows))
        state_ranks = sorted((rank for rank in ranks if rank is not None), reverse=True)
        entries = [formatting.format_state(_STATE_NAMES[rank]) for rank in state_ranks]
        if None in ranks:
            entries.append([_BOUNDARY_MARKER, (" next step", "muted")])
        while entries and formatting.measure_width(formatting.join_parts(entries)) > width:
            entries.pop()
        return formatting.join_parts(entries)

    def _find_cursor_offset(self) -> int:
        """Return the position in the job of the subjob at the cursor, or -1."""
        key = self.cursor_key
        if key is None or key.is_heading:
            return -1
        steps = self.model.steps.items()
        offset = sum(len(step.rows) for index, step in steps if index < key.step_index)
        return offset + key.subjob_index

    def _list_sections(self) -> list[range]:
        """Return each step's subjob positions. Consecutive steps of one subjob form one section."""
        sizes = [len(step.rows) for _, step in sorted(self.model.steps.items()) if step.rows]
        sections, start = [], 0
        for is_single, run in groupby(sizes, lambda size: size == 1):
            for size in [sum(run)] if is_single else run:
                sections.append(range(start, start + size))
                start += size
        return sections

    def _arrange_rows(self, width: int, height: int) -> None:
        """Divide the subjobs among the cells, unless their number and the size are unchanged."""
        sections = self._list_sections()
        if (sections, width, height) == self._layout_key:
            return
        self._layout_key = sections, width, height
        subjob_count = len(self._subjob_ranks)
        if len(sections) * _MIN_CELLS_PER_SECTION > width * height:
            sections = [range(subjob_count)]
        boundary_count = len(sections[1:])
        has_gaps = subjob_count + boundary_count <= math.ceil(width / 2) * height
        self._cell_width = 2 if has_gaps else 1
        cells_per_row = math.ceil(width / self._cell_width)
        capacity = cells_per_row * height - boundary_count
        scale = 1
        if subjob_count > capacity:
            # The last cell of each section may be partly empty.
            scale = math.ceil(subjob_count / (capacity - boundary_count))
        self._subjobs_per_cell = scale
        cells: list[range] = []
        for section in sections:
            if cells:
                cells.append(section[:0])
            cells += (section[start : start + scale] for start in range(0, len(section), scale))
        gap = " " if has_gaps else ""
        self._rows = [_Row(list(row), gap) for row in batched(cells, cells_per_row, strict=False)]

    def on_click(self, event: events.Click) -> None:
        """Post CellClicked for the most severe subjob in the clicked cell."""
        # The border and padding occupy two columns and one row.
        column, row_index = (event.x - 2) // self._cell_width, event.y - 1
        if not (
            0 <= row_index < len(self._rows) and 0 <= column < len(self._rows[row_index].cells)
        ):
            return
        row = self._rows[row_index]
        rank, offsets = row.cell_ranks[column], row.cells[column]
        if rank is None:
            return
        offset = self._subjob_ranks.index(rank, offsets.start)
        for step_index, step in sorted(self.model.steps.items()):
            if offset < len(step.rows):
                self.post_message(self.CellClicked(SubjobRowKey(step_index, offset)))
                return
            offset -= len(step.rows)
