"""Searches a subjob's output for a text, block by block, in a background thread."""

from collections.abc import Callable, Iterator

from textual.dom import DOMNode

from gridtui.client.output_reader import READ_SIZE_BYTES, ChunkSource
from gridtui.console.state.workers import call_in_thread, show_notification
from gridtui.console.widgets.output.file_window import (
    read_full_chunk,
)
from gridtui.console.widgets.output.rendering import (
    RenderOptions,
)
from gridtui.errors import GridtuiError

_SEARCH_BLOCK_BYTES = 4 * READ_SIZE_BYTES


class OutputSearcher:
    """Searches a whole output file in the background, in blocks so that it can be aborted.

    `on_result` receives the offset of the match, or None if there is none.
    """

    def __init__(self, owner: DOMNode, on_result: Callable[[int | None], object]) -> None:
        self._owner = owner
        self._on_result = on_result
        self._match_offset: int | None = None
        self._generation = 0
        """Incremented to abort the running search."""
        self.status_text = ""

    def reset_search(self) -> None:
        """Clear the last match, and abort any running search."""
        self._match_offset = None
        self.status_text = ""
        self._generation += 1

    def find_next_match(
        self,
        source: ChunkSource,
        options: RenderOptions,
        start_offset: int,
        size_bytes: int,
        direction: int,
    ) -> None:
        """Search forward (`direction` 1) or backward (-1) from the last match or `start_offset`."""
        if self._match_offset is not None:
            start_offset = self._match_offset + (direction > 0)
        needle = options.search_text.encode(options.encoding, "replace")
        self._generation += 1
        generation = self._generation

        def search_file() -> int | None:
            results = search_file_blocks(source, needle, start_offset, size_bytes, direction)
            for match_offset in results:
                if match_offset is not None or generation != self._generation:
                    return match_offset
            return None

        def handle_result(match_offset: int | None, failure_text: str = "not found") -> None:
            if generation == self._generation:
                self._match_offset = match_offset
                suffix = f"  {failure_text}" if match_offset is None else ""
                self.status_text = f"/{options.search_text}{suffix}"
                self._on_result(match_offset)

        def handle_error(error: GridtuiError) -> None:
            show_notification(self._owner, str(error), is_error=True)
            handle_result(None, "search failed")

        self.status_text = f"/{options.search_text}  searching…"
        call_in_thread(self._owner, search_file, handle_result, handle_error)


def search_file_blocks(
    source: ChunkSource, needle: bytes, start_offset: int, size_bytes: int, direction: int
) -> Iterator[int | None]:
    """Search for `needle` from `start_offset`, ignoring ASCII case and wrapping around.

    Yield one result per block: the file offset of its nearest match, or None.
    """
    needle = needle.lower()
    blocks = [
        (offset, min(offset + _SEARCH_BLOCK_BYTES, range_end))
        for range_start, range_end in ((start_offset, size_bytes), (0, start_offset))
        for offset in range(range_start, range_end, _SEARCH_BLOCK_BYTES)
    ]
    for block_start, block_end in blocks[::direction]:
        max_bytes = block_end - block_start + len(needle) - 1
        data = read_full_chunk(source, block_start, max_bytes).data.lower()
        index = data.find(needle) if direction > 0 else data.rfind(needle)
        yield block_start + index if index >= 0 else None
