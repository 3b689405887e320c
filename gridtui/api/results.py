"""The table of a job's results, with a row for each subjob."""

from collections.abc import Iterable, Iterator
from typing import Any

from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_count
from gridtui.protocol.responses import ResultView
from gridtui.runner.shared.protocol import MAX_OUTPUT_VALUE_BYTES

type ResultRow = dict[str, Any]
"""A subjob's cells by column. A parameter or an output value is text, and a missing one is None."""

BUILT_IN_COLUMNS = ("name", "state", "node", "status", "time", "cpu_time", "peak_memory")
# A table is rejected if it exceeds both, as when each subjob writes a key of its own.
_MAX_OUTPUT_KEYS = 1000
_MAX_OUTPUT_CELLS = 10_000_000


class ResultTable:
    """The built-in columns, then the parameters, then the output keys in order of appearance."""

    def __init__(self, results: Iterable[ResultView]) -> None:
        """Read all `results`, or raise InvalidInputError if they have too many different keys."""
        self._results = list(results)
        self._parameter_names = _list_keys(result.parameters for result in self._results)
        self._output_keys = _list_keys(result.output_values for result in self._results)
        key_count = len(self._output_keys)
        if key_count > _MAX_OUTPUT_KEYS and key_count * len(self._results) > _MAX_OUTPUT_CELLS:
            raise InvalidInputError(
                f"The {len(self._results):,} subjobs wrote {key_count:,} different keys, which are "
                "too many columns for one table. Let all subjobs write the same keys.",
                "To see the keys of one subjob, give its ID.",
            )
        self.columns = list(BUILT_IN_COLUMNS)
        self.columns += _name_columns(self._parameter_names, "param_", self.columns)
        self.columns += _name_columns(self._output_keys, "output_", self.columns)

    def iter_cells(self) -> Iterator[tuple[Any, ...]]:
        """Yield each subjob's cells, in the order of `columns`."""
        for result in self._results:
            yield (
                result.name,
                result.state.value,
                result.node_name,
                result.exit_status,
                result.elapsed_seconds,
                result.cpu_seconds,
                result.peak_memory_bytes,
                *map(result.parameters.get, self._parameter_names),
                *map(result.output_values.get, self._output_keys),
            )

    def iter_rows(self) -> Iterator[ResultRow]:
        return (dict(zip(self.columns, cells, strict=True)) for cells in self.iter_cells())

    def list_warnings(self) -> list[str]:
        """Return a warning if a subjob wrote a value that was too large to store."""
        omitted = [
            f'"{key}" of {result.name}'
            for result in self._results
            for key, value in result.output_values.items()
            if value is None
        ]
        if not omitted:
            return []
        return [
            f"warning: the results lack {format_count(len(omitted), 'value')} over the limit of "
            f"{MAX_OUTPUT_VALUE_BYTES // 1024} KiB, or of 2 MiB for a subjob, such as {omitted[0]}."
        ]


def _list_keys(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list({key: None for mapping in mappings for key in mapping})


def _name_columns(keys: list[str], prefix: str, existing_columns: list[str]) -> list[str]:
    """Return a distinct name for each key. Only a key in `existing_columns` gets `prefix`."""
    repeated_keys = set(existing_columns).intersection(keys)
    used_names = {*existing_columns, *keys}
    names = []
    for key in keys:
        name = key
        while key in repeated_keys and name in used_names:
            name = prefix + name
        used_names.add(name)
        names.append(name)
    return names
