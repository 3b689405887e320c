"""Wall time of `gridtui check` on the largest valid placements and on pathological ones."""

import random
from collections.abc import Callable

from benchmarks.measurement import open_local_environment, report_row, report_under, time_command
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES, MAX_PLACEMENT_NODES

NODES = [
    b"node-%03d.rack-%02d.grid.example" % (index, index % 8) for index in range(MAX_PLACEMENT_NODES)
]


def build_max_size_placement(build_line_tail: Callable[[int, random.Random], bytes]) -> bytes:
    """Return a placement of 4,096 distinct lines, padded with spaces to exactly the size limit.

    `build_line_tail(index, rng)` returns the node list and info values of one line.
    """
    header = b"FORMATID=0202\n"
    rng = random.Random(0)
    width, remainder = divmod(MAX_PLACEMENT_BYTES - len(header), MAX_PLACEMENT_LINES - 1)
    lines = [
        (b"DATA%04d,%d,,%s" % (index, index, build_line_tail(index, rng))).ljust(
            width - 1 + (index < remainder)
        )
        + b"\n"
        for index in range(MAX_PLACEMENT_LINES - 1)
    ]
    return header + b"".join(lines)


def build_long_info(index: int, rng: random.Random) -> bytes:
    values = (rng.randbytes(128).hex().encode() for _ in range(32))
    return b",".join(rng.sample(NODES, 88)) + b";" + b",".join(values)


def build_all_nodes(index: int, rng: random.Random) -> bytes:
    values = (rng.randbytes(110).hex().encode() for _ in range(32))
    return b",".join(rng.sample(NODES, MAX_PLACEMENT_NODES)) + b";" + b",".join(values)


def build_padded_nodes(index: int, rng: random.Random) -> bytes:
    paddings = (b" \t" * rng.randrange(10, 14) for _ in NODES)
    nodes = rng.sample(NODES, MAX_PLACEMENT_NODES)
    return b",".join(
        padding + node + padding for padding, node in zip(paddings, nodes, strict=True)
    )


def build_shift_jis_info(index: int, rng: random.Random) -> bytes:
    values = (
        f"{index:04}{value_index:02}{'売上表示データ' * 17}".encode("cp932")
        for value_index in range(32)
    )
    return b",".join(rng.sample(NODES, 100)) + b";" + b",".join(values)


def build_unique_nodes(index: int, rng: random.Random) -> bytes:
    return b",".join(b"n%d-%d" % (index, node_index) for node_index in range(MAX_PLACEMENT_NODES))


# Each case has a label, a function that builds the file, the exit code, and the target in seconds.
CASES: list[tuple[str, Callable[[], bytes], int, float | None]] = [
    ("small", lambda: b"FORMATID=0101\nD1,n1\nD2,n2\n", 0, 0.12),
    ("long info", lambda: build_max_size_placement(build_long_info), 0, 0.6),
    ("128 nodes per line", lambda: build_max_size_placement(build_all_nodes), 0, 0.6),
    ("padded node names", lambda: build_max_size_placement(build_padded_nodes), 0, 0.6),
    ("Shift_JIS", lambda: build_max_size_placement(build_shift_jis_info), 0, 0.6),
    (
        "one line of commas",
        lambda: b"FORMATID=0101\nD1" + b"," * (MAX_PLACEMENT_BYTES - 16),
        1,
        None,
    ),
    ("only newlines", lambda: b"\n" * MAX_PLACEMENT_BYTES, 1, None),
    (
        "errors on every line",
        lambda: build_max_size_placement(lambda index, rng: b"a b," * 2000),
        1,
        None,
    ),
    ("524,160 node names", lambda: build_max_size_placement(build_unique_nodes), 1, None),
]


def main() -> None:
    with open_local_environment() as cli_env:
        for name, build_content, exit_code, target in CASES:
            path = cli_env.write_file("placement", build_content())
            elapsed = time_command(cli_env, "check", path, expected_exit_code=exit_code)
            if target:
                report_under(f"check: {name}", elapsed, target, "s")
            else:
                report_row(f"check rejects: {name}", f"{elapsed:.2f} s")


if __name__ == "__main__":
    main()
