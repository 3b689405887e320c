"""The protocol of array programs: they announce rounds on stdout, and read indexes on stdin."""

import re

from gridtui.errors import InvalidInputError
from gridtui.formats.text import escape_to_single_line

ARRAY_STDIN_MESSAGE = (
    "An array with no count cannot have stdin, because its tasks read their index from there."
)
ANNOUNCEMENT_PREFIX = "TUTHPCLIB4D:"
MAX_ROUNDS = 1000
MAX_ARRAY_TASKS = 1_000_000
MAX_PROBE_OUTPUT_BYTES = 64 * 2**20

# Some runtimes print a byte order mark before their output.
_PREFIXED_LINE = re.compile(rb"\n(?:\xef\xbb\xbf)?(%s[^\n]*)" % ANNOUNCEMENT_PREFIX.encode())
_ANNOUNCEMENT = re.compile(rb"%ssubmit:0*([0-9]+)(?:\s.*)?" % ANNOUNCEMENT_PREFIX.encode())
_SKIP_ROUND_ANSWER = "-1\n"

PROBE_STDIN = _SKIP_ROUND_ANSWER * (MAX_ROUNDS + 1)


def parse_round_sizes(probe_output: bytes) -> list[int]:
    """Return the number of tasks in each round that `probe_output` announces.

    Raises:
        InvalidInputError: There is no announcement, one is malformed, or a limit is exceeded.
            The message is a clause whose subject, "it", is the probe.
    """
    syntax = f"{ANNOUNCEMENT_PREFIX}submit:N"
    sizes: list[int] = []
    for line in _PREFIXED_LINE.finditer(b"\n" + probe_output):
        if not (announcement := _ANNOUNCEMENT.fullmatch(line[1])):
            text = escape_to_single_line(line[1][:80].decode(errors="replace"))
            raise InvalidInputError(f'it printed "{text}", which is not {syntax} with an integer N')
        sizes.append(int(announcement[1][:20]))
        if len(sizes) > MAX_ROUNDS:
            raise InvalidInputError(
                f"it announced more than {MAX_ROUNDS:,} rounds, which is the limit"
            )
    if not sizes:
        raise InvalidInputError(f"it printed no line {syntax}. Make it print one, or use --count N")
    if sum(sizes) > MAX_ARRAY_TASKS:
        raise InvalidInputError(
            f"it announced more than {MAX_ARRAY_TASKS:,} tasks, which is the limit"
        )
    return sizes


def build_task_stdin(array_index: int, round_number: int, round_count: int) -> str:
    """Return a task's stdin: `array_index` for `round_number` (from 1), and -1 for other rounds."""
    earlier_rounds = _SKIP_ROUND_ANSWER * (round_number - 1)
    later_rounds = _SKIP_ROUND_ANSWER * (round_count - round_number)
    return f"{earlier_rounds}{array_index}\n{later_rounds}"
