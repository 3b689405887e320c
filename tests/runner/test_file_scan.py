"""Scans of files, compared with plain operations on their lines."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.runner.shared import file_scan
from gridtui.runner.shared.protocol import FileScanRequest, ScannedFile

REQUEST = FileScanRequest(0, [], None, False, None, 2**20, True)


def scan_to_end(file, **fields):
    data = b""
    while True:
        response = file_scan.build_scan_response(REQUEST._replace(files=[file], **fields))
        (result,) = response.results
        data += response.data
        if result.next_offset >= result.size_bytes:
            return data, result.error_message
        file = file._replace(resume_offset=result.next_offset)


def test_a_resumed_scan_equals_tail_and_grep(tmp_path, monkeypatch):
    monkeypatch.setattr(file_scan, "_BLOCK_BYTES", 4)
    path = tmp_path / "output"

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(
        st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r", b"\xff"]), max_size=40).map(b"".join),
        st.sampled_from([None, "", "^$", "^a", "b$", "a.b"]),
        st.none() | st.integers(0, 6),
        st.integers(1, 9),
    )
    def check_scan(content, pattern, line_count, max_bytes):
        path.write_bytes(b"a\nb" + content + b"a\n")
        lines = re.findall(rb"[^\n]*\n|[^\n]+", content)
        if line_count is not None:
            lines = lines[max(0, len(lines) - line_count) :]
        if pattern is not None:
            lines = [line.removesuffix(b"\n") for line in lines]
            lines = [line + b"\n" for line in lines if re.search(pattern.encode(), line)]
        file = ScannedFile(str(path), 3, 3 + len(content))
        result = scan_to_end(file, pattern=pattern, tail_line_count=line_count, max_bytes=max_bytes)
        assert result == (b"".join(lines), "")

    check_scan()


def test_an_overlong_line_is_an_error_after_the_earlier_matches(tmp_path):
    path = tmp_path / "output"
    path.write_bytes(b"x1\n" + b"x" * (file_scan.MAX_LINE_BYTES + 1))
    data, error_message = scan_to_end(ScannedFile(str(path)), pattern="x")
    assert data == b"x1\n"
    assert "longer than 8 MiB" in error_message
