"""Downloaded results are synced before they are renamed, and both precede the acknowledgement."""

import errno
import os

import pytest

from gridtui.engine.transfer import result_download
from gridtui.engine.transfer.result_download import (
    ResultDownload,
    commit_downloads,
    read_checkpoint,
)
from gridtui.runner.shared import chunks, manifests, result_files


@pytest.fixture
def file_chunks(tmp_path):
    (tmp_path / "node/files/deep").mkdir(parents=True)
    (tmp_path / "node/files/deep/r").write_bytes(b"r" * (chunks.CHUNK_SIZE_BYTES + 1))
    (tmp_path / "node/out").write_text("output")
    (tmp_path / "node/rep").write_text("Output file: remote path\n")
    entries = manifests.iter_manifest_entries(str(tmp_path / "node"), "", pytest.fail)
    return list(chunks.iter_chunks(manifests.build_manifest(list(entries))))


def start_download(directory, file_chunks=(), **paths):
    """Return a download that has received `file_chunks`. `paths` override its destinations."""
    paths = {"files": "job/a", "out": "job/a.out", "rep": "job/a.rep"} | paths
    destinations = {name: str(directory / path) for name, path in paths.items()}
    download = ResultDownload(
        directory / "state/checkpoint", str(directory / "job/.arriving"), destinations, 0o022
    )
    for chunk in file_chunks:
        download.write_chunk(chunk)
    return download


def test_files_are_synced_before_rename_and_directories_before_commit(
    tmp_path, file_chunks, monkeypatch
):
    download = start_download(tmp_path, file_chunks)
    job_directory = tmp_path / "job"
    checkpoint = tmp_path / "state/checkpoint"
    # The key is whether the results had been renamed at the time of the fsync.
    synced_inodes = {False: set(), True: set()}

    def fsync(descriptor):
        assert not download.is_committed
        assert read_checkpoint(checkpoint).is_complete == (job_directory / "a").exists()
        synced_inodes[(job_directory / "a").exists()].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    assert commit_downloads([download]) == {}
    assert download.is_committed
    assert synced_inodes[False] >= {path.stat().st_ino for path in job_directory.rglob("*")}
    assert synced_inodes[True] >= {
        path.stat().st_ino
        for path in (job_directory, job_directory / "a.rep", checkpoint, checkpoint.parent)
    }


def test_fsync_failure_names_the_file_and_restarts_the_download(tmp_path, file_chunks, monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > chunks.CHUNK_SIZE_BYTES:
            raise OSError(errno.ENOSPC, "No space")

    download = start_download(tmp_path, file_chunks)
    monkeypatch.setattr(os, "fsync", fsync)
    assert commit_downloads([download])[download].errno == errno.ENOSPC
    assert download.current_file_path == f"{tmp_path}/job/a/deep/r"
    download.resume_from_checkpoint()
    assert (download.is_committed, download.writer.offset) == (False, 0)
    assert os.listdir(tmp_path / "job") == []


def test_partial_download_resumes_after_restart_but_not_after_reboot(
    tmp_path, file_chunks, monkeypatch
):
    start_download(tmp_path, file_chunks[:1])
    (restarted := start_download(tmp_path)).resume_from_checkpoint()
    monkeypatch.setattr(result_download, "_BOOT_ID", "another")
    (rebooted := start_download(tmp_path)).resume_from_checkpoint()
    assert (restarted.writer.offset, rebooted.writer.offset) == (file_chunks[1].offset, 0)


def test_result_output_and_report_with_the_same_destination_are_all_kept(tmp_path, file_chunks):
    download = start_download(tmp_path, file_chunks, out="job/a/deep/r", rep="job/a/deep/r")
    assert commit_downloads([download]) == {}
    deep_directory = tmp_path / "job/a/deep"
    assert (deep_directory / "r").stat().st_size == chunks.CHUNK_SIZE_BYTES + 1
    assert (deep_directory / "r.1").read_text() == "output"
    assert (deep_directory / "r.2").read_text() == f"Output file: {deep_directory}/r.1\n"


def test_failed_cross_device_move_keeps_the_source_file(tmp_path, monkeypatch):
    def rename(source, _):
        raise OSError(errno.ENOSPC if b".arriving" in source else errno.EXDEV, "")

    (tmp_path / "out").write_text("output")
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
        result_files.move_atomically(f"{tmp_path}/out", f"{tmp_path}/other", 0o022)
    assert os.listdir(tmp_path) == ["out"]


def test_overlapping_commits_of_one_download_record_the_same_paths(tmp_path, file_chunks):
    download = start_download(tmp_path, file_chunks)
    interrupted_commit = download.iter_commit_phases()
    next(interrupted_commit)
    assert commit_downloads([download]) == {}
    next(interrupted_commit)
    expected_paths = {"files": "job/a", "out": "job/a.out", "rep": "job/a.rep"}
    assert read_checkpoint(tmp_path / "state/checkpoint").destination_paths == {
        name: str(tmp_path / path) for name, path in expected_paths.items()
    }
