"""Coverage-guided fuzzing: python -m tests.stress.fuzz placement|flow|framing SECONDS.

An input that crashes, takes over ten seconds or fails an assertion is saved in the working
directory.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

from tests.support.flow_examples import EXAMPLE_FLOW

with atheris.instrument_imports(include=["gridtui"]):
    from gridtui.engine.message_validation import parse_runner_message
    from gridtui.engine.runner_frames import create_frame_decoder
    from gridtui.formats import placement
    from gridtui.formats.diagnostics import format_diagnostics
    from gridtui.formats.flow import tree
    from gridtui.runner.shared import framing, protocol
    from gridtui.runner.shared.protocol import EMPTY_TRACE
    from gridtui.specs.job_files import parse_flow_file

REPOSITORY_DIRECTORY = Path(__file__).parents[2]


def check_diagnostics(data, diagnostics):
    """Assert that each diagnostic is on a line of `data`, and that none prints an escape byte."""
    line_count = data.count(b"\n") + 1
    assert all(item.line is None or 1 <= item.line <= line_count for item in diagnostics)
    assert "\x1b" not in format_diagnostics("file", data, diagnostics)


def fuzz_placement(data):
    document = placement.parse_placement(data, [b",", b"|", b"\x81"][len(data) % 3])
    check_diagnostics(data, document.diagnostics)
    assert (document.error_exit_code is None) == bool(document.entries)
    assert len({entry.data_id for entry in document.entries}) == len(document.entries)
    assert all(
        entry.nodes and b"\0" not in b"".join(entry.info_values) for entry in document.entries
    )


def build_placement_seeds():
    cases = json.loads((REPOSITORY_DIRECTORY / "tests/formats/placement/cases.json").read_bytes())[
        "cases"
    ]
    return [case["text"].encode(case.get("encoding", "utf-8")) for case in cases]


def fuzz_flow(data):
    parsed = parse_flow_file(data)
    check_diagnostics(data, parsed.diagnostics)
    graph = parsed.spec.graph
    tree.format_tree(tree.build_tree_lines(graph))
    if parsed.is_valid:
        positions = {order_id: index for index, order_id in enumerate(graph.sorted_ids)}
        assert positions.keys() >= graph.orders.keys()
        assert all(
            positions[dependency] < positions[order_id]
            for order_id, dependencies in graph.dependencies.items()
            for dependency in dependencies
        )


def build_flow_seeds():
    orders = json.dumps(
        {order_id: {"class": "a.sh", "kv": {"k": "v"}} for order_id in "ABCDEFGHIJKZ"}
    )
    samples = [path.read_bytes() for path in REPOSITORY_DIRECTORY.glob("sample_configs/**/*.flow")]
    return [EXAMPLE_FLOW.encode(), f"{EXAMPLE_FLOW}\n{orders}".encode(), b"A,B>D+(A,B)C", *samples]


def decode_messages(chunks):
    """Return the runner messages in the byte strings `chunks`, or None if they are invalid."""
    decoder = create_frame_decoder()
    try:
        return [
            parse_runner_message(*message) for chunk in chunks for message in decoder.feed(chunk)
        ]
    except framing.FrameError:
        return None


def fuzz_framing(data):
    # Mutation rarely keeps a frame header valid, so each input is also used as a frame's body.
    text, _, blob = data.partition(b"\0")
    for stream in data, len(text).to_bytes(4) + len(blob).to_bytes(4) + text + blob:
        messages = decode_messages([stream])
        chunk_size = len(stream) // 5 + 1
        offsets = range(0, len(stream), chunk_size)
        assert messages == decode_messages([stream[i : i + chunk_size] for i in offsets])
        if messages:
            assert decode_messages([framing.encode_frames(messages)]) == messages


def build_framing_seeds():
    trace = EMPTY_TRACE._replace(timeline=[("command", 0.5, "started")])
    messages = [
        protocol.Hello(
            protocol.RUNNER_PROTOCOL_VERSION, "journal", "boot", [1], 2, "host", "user", "/", 1.0
        ),
        protocol.AttemptProgress(1, "running", trace, 2.0),
        protocol.UserMessage(1, 1, "hook", "é\udcff"),
        protocol.AttemptResult(1, "exited", "", 0, 0, False, 1.0, 1.0, 1.0, 9, trace, {"k": None}),
        protocol.AttemptsReturned([1, 2], "full"),
        protocol.FileReadResponse(1, 0, 0, 9, "", b""),
        protocol.HealthCheckResponse(1, [("python", True, "3")]),
        protocol.Pong(1.0, 2.0, 0.5),
    ]
    frames = [framing.encode_frames([message]) for message in messages]
    return [*frames, *(frame[8:] for frame in frames), b'[["Data",1,0,3,9,"",3]]\0abc']


TARGETS = {
    "placement": (fuzz_placement, build_placement_seeds),
    "flow": (fuzz_flow, build_flow_seeds),
    "framing": (fuzz_framing, build_framing_seeds),
}


def main(name, duration_seconds):
    target, build_seeds = TARGETS[name]
    with tempfile.TemporaryDirectory() as corpus_directory:
        for index, seed in enumerate(build_seeds()):
            Path(corpus_directory, str(index)).write_bytes(seed)
        limits = [f"-max_total_time={duration_seconds}", "-timeout=10", "-max_len=4096", "-seed=1"]
        atheris.Setup([sys.argv[0], corpus_directory, *limits, "-print_final_stats=1"], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
