"""File reads, atomic writes and drafts."""

import os
import resource
from io import BytesIO

import pytest

from gridtui.console.text import file_io
from gridtui.console.text.buffer import TextBuffer
from gridtui.console.text.drafts import DraftStore
from gridtui.console.text.edit_session import EditSession
from gridtui.state_directory import StateDirectory


def test_save_preserves_mode_and_symlink(tmp_path):
    target, link = tmp_path / "real", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to("real")
    assert file_io.write_lines_atomically(
        link, [b"new\r\n", b"\xff"]
    ) == file_io.get_file_signature(target)
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new\r\n\xff", 0o640)


def test_failed_save_keeps_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "full" / "a"
    file_io.write_lines_atomically(path, [b"old"])
    old_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, old_limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            file_io.write_lines_atomically(path, [bytes(2**24), b"x"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old_limits)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["a"])


def test_read_enforces_line_and_size_limits(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"\n" * file_io.MAX_OPEN_LINES)
    assert len(file_io.read_lines(path)[0]) == file_io.MAX_OPEN_LINES
    path.write_bytes(b"\n" * file_io.MAX_OPEN_LINES + b"x")
    with pytest.raises(OSError, match="500,000 lines"):
        file_io.read_lines(path)
    path.write_bytes(b"")
    os.truncate(path, file_io.MAX_OPEN_BYTES + 1)
    with pytest.raises(OSError, match="128 MB"):
        file_io.read_lines(path)


def test_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for operation in (file_io.read_lines, lambda path: file_io.write_lines_atomically(path, [])):
        with pytest.raises(OSError, match="pipe"):
            operation(pipe)


def create_draft_store(path, on_failure):
    return DraftStore(
        StateDirectory.from_environ({"GRIDTUI_HOME": str(path.parent / "state")}), path, on_failure
    )


def record_edits(path, *texts, on_failure=pytest.fail):
    drafts = create_draft_store(path, on_failure)
    session = EditSession(TextBuffer(BytesIO(b"\xff\r\n")))
    session.buffer.on_edit = lambda edit: drafts.record_edit(edit, session.buffer.lines, None)
    for text in texts:
        session.insert_text(text)
    return drafts


def test_draft_of_other_version_is_ignored_and_preserved(tmp_path):
    record_edits(tmp_path / "a", "one").close()
    reader = create_draft_store(tmp_path / "a", pytest.fail)
    draft_path = reader.find_newest_orphan().draft_path
    draft_path.write_bytes(
        newer_data := draft_path.read_bytes().replace(b'"version": 1', b'"version": 2')
    )
    assert reader.find_newest_orphan() is None
    assert draft_path.read_bytes() == newer_data


def test_draft_is_private_and_truncated_record_is_skipped(tmp_path):
    record_edits(tmp_path / "a", "one\n", "two").close()
    reader = create_draft_store(tmp_path / "a", pytest.fail)
    orphan = reader.find_newest_orphan()
    assert orphan.data == b"one\r\ntwo\xff\r\n"
    assert orphan.draft_path.stat().st_mode & 0o077 == 0
    orphan.draft_path.write_bytes(orphan.draft_path.read_bytes()[:-1])
    assert reader.find_newest_orphan().data == b"one\r\n\xff\r\n"
    assert create_draft_store(tmp_path / "b", pytest.fail).find_newest_orphan() is None


def test_unusable_state_directory_is_reported_once(tmp_path):
    (tmp_path / "state").touch()
    causes = []
    record_edits(tmp_path / "a", "x", "y", on_failure=causes.append).close()
    assert len(causes) == 1
    assert "state" in causes[0]
