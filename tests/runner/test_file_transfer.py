"""Manifests, chunks, fetch patterns, and the validation and commit of received results."""

import os
import stat
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.engine.transfer.result_download import ResultDownload, commit_downloads
from gridtui.runner.shared import chunks, manifests, result_files
from gridtui.runner.shared.chunks import CHUNK_SIZE_BYTES, ChunkWriter, InvalidChunkError
from gridtui.runner.shared.protocol import FileChunk

FILE_SIZES = st.lists(
    st.sampled_from(
        [0, 1, CHUNK_SIZE_BYTES - 130, CHUNK_SIZE_BYTES, CHUNK_SIZE_BYTES + 1, 2 * CHUNK_SIZE_BYTES]
    ),
    max_size=4,
)


def build_directory_manifest(directory):
    entries = manifests.iter_manifest_entries(str(directory), "", pytest.fail)
    return manifests.build_manifest(list(entries))


def build_one_byte_chunk(path, mode):
    return FileChunk(
        transfer_id="1",
        request_serial=0,
        manifest_digest="",
        offset=0,
        stream_length=2,
        segments=[(path, mode, 0, 1, 0, 1)],
        error_message="",
        data=b"/",
    )


def create_download(directory):
    destinations = {"files": str(directory / "job/a"), "out": str(directory / "job/a.out")}
    return ResultDownload(
        directory / "checkpoint", str(directory / "job/.staging"), destinations, 0o022
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(FILE_SIZES)
def test_transfer_can_resume_after_every_chunk(tmp_path_factory, sizes):
    source = tmp_path_factory.mktemp("from")
    destination = tmp_path_factory.mktemp("to")
    contents = {str(index): os.urandom(size) for index, size in enumerate(sizes)}
    for name, data in contents.items():
        (source / name).write_bytes(data)
    writer = ChunkWriter(str(destination), 0o022)
    while not writer.is_complete:
        chunk = next(
            chunks.iter_chunks(build_directory_manifest(source), start_offset=writer.offset)
        )
        assert len(chunk.data) <= CHUNK_SIZE_BYTES
        writer.write_chunk(chunk)
    assert {path.name: path.read_bytes() for path in destination.iterdir()} == contents


def test_chunks_are_larger_only_while_the_link_is_fast(tmp_path, monkeypatch):
    content = os.urandom(2 * chunks.BULK_CHUNK_SIZE_BYTES)
    (tmp_path / "a").write_bytes(content)
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(chunks, "time", clock)
    window = chunks.FlowControlWindow()
    manifest = build_directory_manifest(tmp_path)
    stream = chunks.iter_chunks(manifest, get_chunk_size=window.get_chunk_size)
    blocks = [next(stream).data]
    window.acknowledge_bytes(chunks.MAX_WINDOW_BYTES)
    blocks.append(next(stream).data)
    clock.monotonic = lambda: 1.0
    window.acknowledge_bytes(1)
    blocks += [chunk.data for chunk in stream]
    expected_sizes = [CHUNK_SIZE_BYTES, chunks.BULK_CHUNK_SIZE_BYTES, *[CHUNK_SIZE_BYTES] * 3]
    assert list(map(len, blocks)) == expected_sizes
    assert b"".join(blocks) == content


def test_file_modified_during_transfer_is_an_error(tmp_path):
    (tmp_path / "a").write_bytes(bytes(2 * CHUNK_SIZE_BYTES))
    stream = chunks.iter_chunks(build_directory_manifest(tmp_path))
    assert not next(stream).error_message
    os.utime(tmp_path / "a", (1, 1))
    assert next(stream).error_message.startswith(f"{tmp_path}/a: File was modified")


@pytest.mark.parametrize(
    "name", ["../x", "/x", "files/../../x", "files//x", "files/\0", "files/\ud800", "rep", "out/x"]
)
def test_invalid_result_path_is_rejected(tmp_path, name):
    with pytest.raises(InvalidChunkError):
        create_download(tmp_path).write_chunk(build_one_byte_chunk(name, 0o644))
    assert not list(tmp_path.iterdir())


def test_symlink_and_setuid_bits_are_dropped_and_commit_is_idempotent(tmp_path):
    mode = stat.S_IFLNK | stat.S_ISUID | 0o755
    download = create_download(tmp_path)
    resumed_download = create_download(tmp_path)
    download.write_chunk(build_one_byte_chunk("files/l", mode))
    commit_downloads([download])
    resumed_download.resume_from_checkpoint()
    commit_downloads([resumed_download])
    assert resumed_download.is_committed and os.listdir(tmp_path / "job") == ["a"]
    assert (tmp_path / "job/a/l").lstat().st_mode == stat.S_IFREG | 0o755


def test_commit_results_syncs_files_before_renaming_and_directories_after(tmp_path):
    staging = tmp_path / "staging"
    (staging / "files").mkdir(parents=True)
    (staging / "files/a").touch()
    (staging / "out").touch()
    destinations = dict.fromkeys(["files", "out"], f"{tmp_path}/job/result")
    final_paths = {}
    renames = []

    def record_rename(name):
        renames.append((final_paths[name], (staging / name).exists()))

    steps = result_files.commit_results(
        str(staging), destinations, final_paths, 0o022, record_rename
    )
    assert list(next(steps)) == [f"{staging}/{name}" for name in ("files", "files/a", "out")]
    assert not renames
    assert list(next(steps)) == [f"{tmp_path}/job"]
    assert renames == [(f"{tmp_path}/job/result", True), (f"{tmp_path}/job/result.1", True)]
    assert sorted(os.listdir(tmp_path / "job")) == ["result", "result.1"]


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        ("*.json", ["a.json", "d/b.json", "d/e/c.json"]),
        ("./*.json", ["a.json"]),
        ("d/*.json", ["d/b.json"]),
        ("d/**/*.json", ["d/b.json", "d/e/c.json"]),
        ("*/*/c.json", ["d/e/c.json"]),
        ("e/", ["d/e", "d/e/c.json"]),
        ("x[1]", ["x[1]"]),
    ],
)
def test_fetch_pattern_matches_expected_paths(tmp_path, pattern, expected_paths):
    (tmp_path / "d/e").mkdir(parents=True)
    for name in ("a.json", "d/b.json", "d/e/c.json", "x[1]"):
        (tmp_path / name).touch()
    search = result_files.ResultFileSearch(str(tmp_path), [pattern])
    list(search.scan_directory())
    assert [entry.relative_path for entry in search.entries] == [
        f"files/{name}" for name in expected_paths
    ]


@pytest.mark.parametrize("pattern", ["./r", "out/*.json", "out/**/r", "*/r"])
def test_search_skips_directories_that_no_pattern_can_match(tmp_path, monkeypatch, pattern):
    (tmp_path / "cache/locked").mkdir(parents=True)
    listed_paths = []
    monkeypatch.setattr(
        result_files, "list_directory", lambda path: listed_paths.append(path) or os.listdir(path)
    )
    list(result_files.ResultFileSearch(str(tmp_path), [pattern]).scan_directory())
    assert str(tmp_path) in listed_paths and f"{tmp_path}/cache/locked" not in listed_paths
