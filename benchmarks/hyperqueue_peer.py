"""Times one HyperQueue job per line of stdin: hyperqueue_peer.py DIRECTORY TASK_COUNT SLOT_COUNT.

The HyperQueue server listens on every address, so run this in a private network namespace.
"""

import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hyperqueue import Client, Job

# The worker forks for each task, so it runs in a separate, small process.
SERVER_PROGRAM = """
import sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(sys.argv[1], WorkerConfig(cores=int(sys.argv[2]))):
    print("ready", flush=True)
    sys.stdin.read()
"""


def time_job(client: Client, root_directory: str, task_count: int) -> float:
    """Return the seconds from submission to the last task, excluding job setup and polling."""
    directory = Path(tempfile.mkdtemp(dir=root_directory))
    job = Job(default_workdir=directory)
    for _ in range(task_count):
        job.program(["/bin/true"])
    marker_path = directory.with_suffix(".done")
    job.program(["touch", str(marker_path)], stdout=None, stderr=None, priority=-1)
    started_at = time.time()
    submitted = client.submit(job)
    failed = client.connection.wait_for_jobs([submitted.id], lambda _: None)
    assert not failed and len(list(directory.iterdir())) == 2 * task_count
    client.forget(submitted)
    return marker_path.stat().st_mtime - started_at


def main(root_directory: str, task_count: str, slot_count: str) -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_PROGRAM, root_directory, slot_count], **pipes
    ) as server:
        assert "ready\n" in server.stdout
        client = Client(root_directory)
        for _ in sys.stdin:
            print("seconds", time_job(client, root_directory, int(task_count)), flush=True)


main(*sys.argv[1:])
