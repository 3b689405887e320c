"""A spool and its file receiver, without a runner."""

import errno
import os
import random

import pytest

from gridtui.runner.execution.stdin_receivers import StdinFileReceiver
from gridtui.runner.shared.protocol import StdinWriteRequest
from gridtui.runner.shared.stdin_chunks import StdinChunkKind
from gridtui.runner.shared.stdin_spool import INPUT_FILE_NAME, StdinSpool, build_write_response

DATA = random.Random(0).randbytes(1000)


def write_chunk(directory, offset, data, kind=StdinChunkKind.DATA):
    return build_write_response(StdinWriteRequest(0, str(directory), offset, kind, data))


@pytest.mark.parametrize("seed", range(10))
def test_repeated_and_overlapping_chunks_in_any_order_give_exact_file(tmp_path, seed):
    generator = random.Random(seed)
    spans = [(offset, offset + 100) for offset in range(0, len(DATA), 100)]
    spans += [sorted(generator.sample(range(len(DATA)), 2)) for _ in range(3)]
    generator.shuffle(spans)
    receiver = StdinFileReceiver(str(tmp_path))
    write_chunk(tmp_path, len(DATA), b"", StdinChunkKind.END)
    for start, end in spans:
        write_chunk(tmp_path, start, DATA[start:end])
        receiver.forward_chunks()
        expected_prefix = DATA[: receiver.status.written_bytes]
        assert (tmp_path / INPUT_FILE_NAME).read_bytes().startswith(expected_prefix)
    receiver.close()
    assert receiver.is_complete
    assert (tmp_path / INPUT_FILE_NAME).read_bytes() == DATA


def test_data_is_written_once(tmp_path):
    receiver = StdinFileReceiver(str(tmp_path))
    write_chunk(tmp_path, 0, DATA)
    receiver.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == len(DATA)


def test_chunk_from_sender_that_saw_no_input_file_is_copied(tmp_path):
    StdinSpool(str(tmp_path)).create_directory()
    write_chunk(tmp_path, 0, DATA)
    receiver = StdinFileReceiver(str(tmp_path))
    receiver.forward_chunks()
    receiver.close()
    assert (tmp_path / INPUT_FILE_NAME).read_bytes() == DATA


def test_senders_write_error_fails_the_receiver(tmp_path):
    (tmp_path / INPUT_FILE_NAME).symlink_to("/dev/full")
    receiver = StdinFileReceiver(str(tmp_path))
    assert write_chunk(tmp_path, 0, DATA).error_message
    receiver.forward_chunks()
    receiver.close()
    assert receiver.error_message.endswith(os.strerror(errno.ENOSPC))
