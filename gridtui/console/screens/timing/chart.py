"""The timeline's panel: its tracks, its cursor, and the keys and mouse events that move them."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from typing import ClassVar

from rich.cells import cell_len
from textual import events
from textual.binding import BindingType
from textual.message import Message

from gridtui.console.actions import build_bindings
from gridtui.console.navigation import ShowSubjob
from gridtui.console.screens.timing import tracks
from gridtui.console.screens.timing.details import find_attempt_row
from gridtui.console.screens.timing.painter import TrackPainter
from gridtui.console.screens.timing.time_window import draw_axis
from gridtui.console.screens.timing.tracks import Bar, NodeTrack, PhaseTrack, SlotTrack, Track
from gridtui.console.screens.timing.viewport import Viewport
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, fit_line, justify_line, make_line
from gridtui.console.widgets.panel import ScrollablePanel
from gridtui.core.timing.layout import TimelineLayout
from gridtui.formats.text import escape_to_single_line

_BORDER_COLUMNS = 2
_MIN_NAME_WIDTH = 5
_SLOT_NUMBER_WIDTH = 3
_BUSY_COLUMN_WIDTH = 5
_MIN_WIDTH_FOR_BUSY_COLUMN = 60
_MAX_GRAPH_HEIGHT = 6
_MAX_TRACK_HEIGHT = 3
_MAX_NODES_WITH_SCROLLED_SLOTS = 2
_ZOOM_FACTOR = 2
_PAN_FRACTION = 4


class TimelineChart(ScrollablePanel, can_focus=True):
    """Draws a TimelineLayout. The job's and the steps' tracks stay above those that scroll."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "open zoom-in zoom-out critical failure rows",
        "fit pan-left pan-right next previous start end next-critical",
        prefix="timeline.",
    ) + build_bindings("", "down up page-down page-up")

    class CursorMoved(Message):
        """The cursor or the window has moved."""

    def __init__(self) -> None:
        super().__init__("Timeline", "chart")
        self.timeline: TimelineLayout | None = None
        self.slow_node_factors: dict[str, float] = {}
        self.placeholder = ""
        self.viewport = Viewport()
        self._shows_slots: bool | None = None
        """None until the user chooses. Slots are then shown if they fit."""
        self._tracks_key: object = None
        self._pinned_tracks: list[Track] = []
        self._node_tracks: list[Track] = []
        self._cursor_key: Hashable = "job"
        self._is_cursor_placed = False
        self._visited_row = -1
        """The attempt that the cursor last jumped to, which orders those with the same midpoint."""
        self._label_width = self._graph_height = self._scrolled_height = 0
        self._track_height = 1
        self._painter: TrackPainter | None = None
        self._painter_key: object = None
        self._drag_column: int | None = None

    def show_layout(self, layout: TimelineLayout) -> None:
        """Show `layout`. The cursor starts at the end of the critical path."""
        if self.timeline is None:
            # Keys that were pressed during loading have moved a window that had no scale.
            self.viewport = Viewport()
            self._is_cursor_placed = False
        self.timeline = layout
        self.viewport.fit_layout(layout)
        if layout.critical_path and not self._is_cursor_placed:
            self._move_to_attempt(next(reversed(layout.critical_path)))

    def find_cursor_bar(self) -> tuple[Track, Bar] | None:
        """Return the track and the bar under the cursor, or None if nothing is drawn."""
        if not self._arrange_tracks():
            return None
        track = self._list_tracks()[self._get_cursor_index()]
        return track, track.find_bar(self.viewport.window, self.viewport.cursor_column)

    def _list_tracks(self) -> list[Track]:
        return [*self._pinned_tracks, *self._node_tracks]

    def _get_cursor_index(self) -> int:
        keys = [track.key for track in self._list_tracks()]
        # The first slot of a node has the same key as the node.
        node_key = (self._cursor_key[0], 0) if isinstance(self._cursor_key, tuple) else None
        return next((keys.index(key) for key in (self._cursor_key, node_key) if key in keys), 0)

    def _arrange_tracks(self) -> bool:
        """Choose the tracks and their sizes for the panel's size. Return whether any fit."""
        layout, width, height = self.timeline, self.size.width - 4, self.size.height - 3
        if not layout or width < 2 or height < 1:
            return False
        key = layout, width, height, self._shows_slots
        if key == self._tracks_key:
            return True
        self._tracks_key = key
        self._pinned_tracks = [PhaseTrack(layout), *tracks.build_step_tracks(layout)[: height // 7]]
        free_height = height - len(self._pinned_tracks)
        shows_slots = self._shows_slots
        if shows_slots is None:
            lane_count = sum(len(node.lanes) for node in layout.nodes.values())
            shows_slots = (
                lane_count <= free_height or len(layout.nodes) <= _MAX_NODES_WITH_SCROLLED_SLOTS
            )
        self._node_tracks = tracks.build_node_tracks(layout, shows_slots=shows_slots)
        spare_height = free_height - len(self._node_tracks)
        graph_height = spare_height if spare_height >= 0 else height // 12
        self._graph_height = min(graph_height, _MAX_GRAPH_HEIGHT, height // 4)
        self._scrolled_height = free_height - self._graph_height
        rows_per_track = self._scrolled_height // max(len(self._node_tracks), 1)
        self._track_height = max(1, min(rows_per_track, _MAX_TRACK_HEIGHT)) if shows_slots else 1
        name_width = max([_MIN_NAME_WIDTH, *map(cell_len, layout.nodes)])
        self._label_width = min(name_width + _SLOT_NUMBER_WIDTH + 1, width // 4)
        busy_width = _BUSY_COLUMN_WIDTH if width >= _MIN_WIDTH_FOR_BUSY_COLUMN else 0
        self.viewport.width = width - self._label_width - busy_width
        self._scroll_to_cursor()
        return True

    def _scroll_to_cursor(self) -> None:
        index = self._get_cursor_index() - len(self._pinned_tracks)
        if index >= 0:
            self.top_row = max(min(self.top_row, index), index - self._scrolled_height + 1)

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        if not (cursor := self.find_cursor_bar()):
            return [
                make_line(line, "muted") for line in formatting.wrap_text(self.placeholder, width)
            ]
        cursor_track, cursor_bar = cursor
        window, has_tints = self.viewport.window, self.context.style_table.has_tints
        key = self._tracks_key, window, has_tints
        if self._painter is None or key != self._painter_key:
            phase_track = self._pinned_tracks[0]
            assert isinstance(phase_track, PhaseTrack)
            self._painter = TrackPainter(phase_track, window, has_tints=has_tints)
            self._painter_key = key
        painter = self._painter
        busy_width = width - self._label_width - window.width
        axis = formatting.merge_spans(draw_axis(window, self.viewport.cursor_column))
        lines = [[(" " * self._label_width, ""), *axis, (" busy"[:busy_width], "muted")]]
        graph, slot_count = painter.draw_usage_graph(self._graph_height)
        for y, line in enumerate(graph):
            label = self._format_label(
                make_line("" if y else "slots", "muted"), "" if y else slot_count
            )
            lines.append(label + line)
        visible_range = self.update_visible_range(len(self._node_tracks), self._scrolled_height)
        for track in (
            self._pinned_tracks + self._node_tracks[visible_range.start : visible_range.stop]
        ):
            track_height = self._track_height if isinstance(track, SlotTrack | NodeTrack) else 1
            selected_bar = cursor_bar if track is cursor_track else None
            track_lines = painter.draw_track(track, selected_bar, track_height)
            is_first = bool(visible_range) and track is self._node_tracks[visible_range.start]
            label = self._draw_track_label(track, is_first)
            if track is cursor_track:
                label = [(text, f"{style} bold".replace("muted", "")) for text, style in label]
            lines.append([*label, *track_lines[0], *self._format_busy_fraction(track, busy_width)])
            lines += ([(" " * self._label_width, ""), *line] for line in track_lines[1:])
        return lines

    def _format_label(self, name: StyledLine, number: object = "") -> StyledLine:
        suffix: StyledLine = [(f"{number} ", "muted")]
        return fit_line(justify_line(name, suffix, self._label_width), self._label_width)

    def _draw_track_label(self, track: Track, needs_name: bool) -> StyledLine:
        """Return a track's label. A node's name is on its first slot, or if `needs_name`."""
        if not isinstance(track, SlotTrack | NodeTrack):
            name = {"job": "job", 0: "steps"}.get(track.key, "")
            return self._format_label(make_line(name, "muted"))
        factor = self.slow_node_factors.get(track.node.name)
        index = track.index if isinstance(track, SlotTrack) else None
        number = ("▲" if factor else "") if index is None else str(index)
        name = escape_to_single_line(track.node.name)
        name = formatting.truncate_middle(name, max(1, self._label_width - len(number) - 2))
        if index and not needs_name:
            name = f"▲{factor:.1f}×" if factor and index == 1 else ""
        return self._format_label([(name, "warning" if factor else "")], number)

    def _format_busy_fraction(self, track: Track, width: int) -> StyledLine:
        """Return the fraction of the visible part of the job for which the track was in use."""
        start = self.viewport.window.start
        end = min(self.viewport.window.end, track.layout.timings.outline.wall_seconds)
        if not width or end <= start:
            return []
        if isinstance(track, SlotTrack):
            fraction = track.lane.compute_busy_fraction(start, end)
        elif isinstance(track, NodeTrack) and track.node.slot_count:
            fraction = track.node.usage.compute_means([start, end])[0] / track.node.slot_count
        else:
            return []
        return [(f"{abs(fraction):.0%}".rjust(width), "muted")]

    def _report_move(self) -> None:
        self._is_cursor_placed = True
        self.post_message(self.CursorMoved())

    def _move_to_attempt(self, row: int) -> None:
        assert self.timeline
        table = self.timeline.table
        node = self.timeline.nodes[table.node_names[row]]
        self._visited_row = row
        self._cursor_key = node.name, node.lanes.index(self.timeline.find_lane(row))
        self.viewport.move_cursor((table.start_times[row] + table.end_times[row]) / 2)
        self._scroll_to_cursor()
        self._report_move()

    def action_move(self, row_delta: int) -> None:
        if self._arrange_tracks():
            all_tracks = self._list_tracks()
            index = max(0, min(self._get_cursor_index() + row_delta, len(all_tracks) - 1))
            self._cursor_key = all_tracks[index].key
            self._scroll_to_cursor()
            self._report_move()

    def action_page(self, page_delta: int) -> None:
        self.action_move(page_delta * max(1, self._scrolled_height))

    def action_step(self, direction: int) -> None:
        """Move to the next bar or gap if `direction` is 1, or to the previous one if it is -1."""
        if not (cursor := self.find_cursor_bar()):
            return
        viewport, (track, bar) = self.viewport, cursor
        column = bar.columns.stop if direction > 0 else bar.columns.start - 1
        if 0 <= column < viewport.width:
            columns = track.find_bar(viewport.window, column).columns
            column = columns[(len(columns) - 1) // 2]
        viewport.move_cursor(viewport.window.get_midpoint(column))
        self._report_move()

    def action_jump(self, direction: int) -> None:
        """Move to the job's end if `direction` is 1, or to its start if it is -1."""
        if self.timeline:
            end = self.timeline.timings.outline.wall_seconds - self.viewport.window.cell_seconds / 2
            self.viewport.move_cursor(end if direction > 0 else 0)
            self._report_move()

    def action_find_critical(self, direction: int) -> None:
        if self.timeline:
            self._move_to_next_attempt(list(self.timeline.critical_path), direction)

    def action_find_failure(self) -> None:
        if self.timeline:
            self._move_to_next_attempt(self.timeline.failed_rows, 1)

    def _move_to_next_attempt(self, rows: list[int], direction: int) -> None:
        """Move to the next or the previous of `rows`, by their midpoints, and wrap around."""
        if not (self.timeline and rows):
            return
        table = self.timeline.table
        targets = sorted(((table.start_times[row] + table.end_times[row]) / 2, row) for row in rows)
        position = self.viewport.cursor_time, self._visited_row
        if direction > 0:
            index = bisect_right(targets, position) % len(targets)
        else:
            index = bisect_left(targets, position) - 1
        self._move_to_attempt(targets[index][1])

    def action_zoom_time(self, direction: int) -> None:
        self.viewport.zoom_by(_ZOOM_FACTOR**-direction, self.viewport.cursor_time)
        self._report_move()

    def action_fit(self) -> None:
        self.viewport.reset_zoom()
        self._report_move()

    def action_pan_time(self, direction: int) -> None:
        self.viewport.pan_by(direction * max(1, self.viewport.width // _PAN_FRACTION))
        self._report_move()

    def action_rows(self) -> None:
        """Switch between a track for each slot and one for each node."""
        self._shows_slots = not any(isinstance(track, SlotTrack) for track in self._node_tracks)
        self._report_move()

    def action_open(self) -> None:
        """Show the attempt under the cursor on the subjob screen."""
        if cursor := self.find_cursor_bar():
            track, bar = cursor
            if (row := find_attempt_row(track, bar.content)) is not None:
                timings = track.layout.timings
                number = int(timings.table.attempt_numbers[row])
                self.post_message(ShowSubjob(timings.get_subjob_id(row), number))

    def _get_column_at(self, event: events.MouseEvent) -> int:
        return max(0, min(event.x - _BORDER_COLUMNS - self._label_width, self.viewport.width - 1))

    def _find_track_at(self, event: events.MouseEvent) -> Track | None:
        visible_tracks = [
            *self._pinned_tracks,
            *self._node_tracks[self.top_row :][: self._scrolled_height],
        ]
        index = event.y - 2 - self._graph_height
        if (offset := index - len(self._pinned_tracks)) > 0:
            index = len(self._pinned_tracks) + offset // self._track_height
        return visible_tracks[index] if 0 <= index < len(visible_tracks) else None

    def on_click(self, event: events.Click) -> None:
        """Move the cursor to the pointer. A double click opens the bar there."""
        if not self._arrange_tracks():
            return
        if track := self._find_track_at(event):
            self._cursor_key = track.key
        self.viewport.move_cursor(self.viewport.window.get_midpoint(self._get_column_at(event)))
        self._report_move()
        if track and event.chain == 2:
            self.action_open()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_column = event.x

    def on_mouse_move(self, event: events.MouseMove) -> None:
        """Pan while a button is held."""
        if event.button and self._drag_column is not None and event.x != self._drag_column:
            self.viewport.pan_by(self._drag_column - event.x)
            self._drag_column = event.x
            self._report_move()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:  # type: ignore[override]
        self._zoom_by_wheel(event, 1 / _ZOOM_FACTOR)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:  # type: ignore[override]
        self._zoom_by_wheel(event, _ZOOM_FACTOR)

    def _zoom_by_wheel(self, event: events.MouseEvent, factor: float) -> None:
        """Zoom at the pointer, unless it is on tracks that can scroll and ctrl is not held."""
        can_scroll = len(self._node_tracks) > self._scrolled_height
        if event.ctrl or not (can_scroll and self._find_track_at(event)):
            event.prevent_default()
            self.viewport.zoom_by(
                factor, self.viewport.window.get_midpoint(self._get_column_at(event))
            )
            self._report_move()
