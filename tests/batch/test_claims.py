"""The claim log gives each attempt to at most one batch job, whatever an NFS client caches."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.engine.executors.batch.shared_queue import QueueEntry, SharedQueue
from gridtui.runner.pool_reader import PoolReader
from gridtui.runner.shared.claims import BatchJobOptions

JOB_COUNT = 3
GROUP_SIZE = 3


def create_pool(directory, attempt_seconds=None, walltime_seconds=None):
    for name in ("claims", "array"):
        (directory / name).mkdir()
    for name in ("queue", "revoked"):
        (directory / name).touch()
    options = BatchJobOptions(JOB_COUNT, GROUP_SIZE, attempt_seconds, walltime_seconds)
    (directory / "array/options").write_text(json.dumps(options))
    return SharedQueue(directory)


def build_entries(attempt_ids):
    return [QueueEntry(attempt_id, b"%d " % attempt_id) for attempt_id in attempt_ids]


class NfsClient:
    """Simulates cached negative lookups, and a request that is repeated after a lost reply."""

    def __init__(self, stale_read_count, loses_reply):
        self._stale_read_count = stale_read_count
        self._loses_reply = loses_reply
        self._real_readlink, self._real_symlink = os.readlink, os.symlink

    def readlink(self, path):
        if self._stale_read_count:
            self._stale_read_count -= 1
            raise FileNotFoundError(path)
        return self._real_readlink(path)

    def symlink(self, target, path):
        self._real_symlink(target, path)
        if self._loses_reply:
            raise FileExistsError(path)


class PoolSimulator:
    """An engine and its batch jobs, of which one acts at a time."""

    def __init__(self, directory):
        self._directory = directory
        self._queue = create_pool(directory)
        self._readers = [PoolReader(f"{directory}/array/{i}", 0) for i in range(JOB_COUNT)]
        self._unconfirmed_ids = []
        self.attempt_count = 0
        self.started = []
        self.reported = {}
        self.revoked_ids = set()

    def synchronize_log(self, added_count=0, revoked_index=None):
        entries = build_entries(range(self.attempt_count, self.attempt_count + added_count))
        self.attempt_count += added_count
        if revoked_index is not None and self.attempt_count:
            self._unconfirmed_ids.append(revoked_index % self.attempt_count)
        self._queue.publish_changes(entries, self._unconfirmed_ids)
        update = self._queue.synchronize_log()
        for owner, attempt_ids in update.claimed_ids.items():
            self.reported |= dict.fromkeys(attempt_ids, owner)
        if not update.error:
            self.revoked_ids |= set(self._unconfirmed_ids) - self.reported.keys()
            self._unconfirmed_ids = []

    def claim_attempts(self, job_index, busy_count):
        try:
            frames = self._readers[job_index].claim_attempts(busy_count)
        except FileExistsError:
            return 0
        attempt_ids = list(map(int, frames.split()))
        assert len(attempt_ids) <= GROUP_SIZE
        self.started += [(attempt_id, f"array/{job_index}") for attempt_id in attempt_ids]
        return len(attempt_ids)

    def restart_engine(self):
        self.synchronize_log(added_count=1)
        self._queue = SharedQueue(self._directory)
        claimable_ids = self._queue.load_published_ids()
        unclaimed_ids = set(range(self.attempt_count)) - self.reported.keys()
        assert claimable_ids == unclaimed_ids - self.revoked_ids


actions = st.one_of(
    st.tuples(st.just("synchronize_log"), st.integers(0, 8), st.none() | st.integers(0, 100)),
    st.tuples(st.just("claim_attempts"), st.integers(0, JOB_COUNT - 1), st.integers(0, GROUP_SIZE)),
    st.tuples(st.just("restart_engine")),
)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.tuples(actions, st.integers(0, 2), st.booleans()), min_size=5, max_size=40))
def test_each_attempt_is_started_once_in_order_or_revoked(steps):
    with tempfile.TemporaryDirectory() as directory, mock.patch("os.fsync"):
        pool = PoolSimulator(Path(directory))
        for (name, *arguments), stale_read_count, loses_reply in steps:
            client = NfsClient(0 if name == "restart_engine" else stale_read_count, loses_reply)
            with mock.patch.multiple(os, readlink=client.readlink, symlink=client.symlink):
                getattr(pool, name)(*arguments)
        pool.synchronize_log()
        for job_index in range(JOB_COUNT):
            while pool.claim_attempts(job_index, 0):
                pass
        pool.synchronize_log()
    started_ids = [attempt_id for attempt_id, _ in pool.started]
    for owner in set(pool.reported.values()):
        own_ids = [attempt_id for attempt_id, name in pool.started if name == owner]
        assert own_ids == sorted(own_ids)
    assert Counter(started_ids) + Counter(pool.revoked_ids) == Counter(range(pool.attempt_count))
    assert pool.reported == dict(pool.started)


def test_queue_is_not_restored_from_log_that_lacks_its_start(tmp_path):
    create_pool(tmp_path).publish_changes(build_entries(range(3)), [])
    PoolReader(f"{tmp_path}/array/0", 0).claim_attempts(0)
    (tmp_path / "claims/0").unlink()
    with pytest.raises(FileNotFoundError):
        SharedQueue(tmp_path).load_published_ids()


def test_batch_job_takes_no_attempt_that_could_pass_walltime(tmp_path):
    queue = create_pool(tmp_path, attempt_seconds=600, walltime_seconds=3600)
    queue.publish_changes(build_entries(range(9)), [])
    early_job = PoolReader(f"{tmp_path}/array/0", elapsed_seconds=2000)
    late_job = PoolReader(f"{tmp_path}/array/1", elapsed_seconds=3000)
    assert [early_job.claim_attempts(2) for _ in range(2)] == [b"0 ", b"1 "]
    # A first claim is always made, or a slow `setup` would cause submissions without end.
    assert [late_job.claim_attempts(2) for _ in range(2)] == [b"2 ", b""]
