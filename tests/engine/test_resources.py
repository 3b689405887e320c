"""GPUs and memory limits on nodes that are reached over real SSH."""

import re
import sys

from tests.support.cli_environment import is_process_alive, wait_until

MEBIBYTE = 2**20
# A second holder of a device fails to create its directory.
HOLD_DEVICE_SCRIPT = """\
device=$GRIDTUI_NODE-$CUDA_VISIBLE_DEVICES
mkdir held-$device && echo $device >>devices || exit 1
until [ -e go ]; do sleep 0.03; done
rmdir held-$device"""
# Each of four processes holds 40 MiB: the same pages, or its own once the file "copy" exists.
FORKING_PROGRAM = """\
import os, sys, time
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.03)
data = bytearray(b"x") * (40 << 20)
os.fork(), os.fork()
with open(sys.argv[1] + ".pids", "a") as file:
    print(os.getpid(), file=file)
if sys.argv[1] == "copying":
    wait_for_file("copy")
    data[::4096] = bytes(len(data) // 4096)
wait_for_file("go")
"""


def test_subjobs_get_their_own_devices_across_an_engine_restart(ssh_env):
    nodes = {"n1": {"slots": 8, "gpus": 2, "memory": "64G"}, "n2": {"slots": 8, "gpus": [3, "5"]}}
    ssh_env.write_config(nodes=nodes)
    script = ssh_env.write_script("hold", HOLD_DEVICE_SCRIPT)
    options = "--nodes=n[1-2]", "--count=12", "--gpus=1", "--memory=100M"
    job_id = ssh_env.submit_detached("array", *options, script)
    wait_until(lambda: len(ssh_env.read_lines("devices")) == 4)
    assert sorted(ssh_env.read_lines("devices")) == ["n1-0", "n1-1", "n2-3", "n2-5"]

    ssh_env.kill_engine()
    wait_until(lambda: "has none free, and 1." in ssh_env.run_cli("why", f"{job_id}.11").stdout)
    node = next(node for node in ssh_env.run_cli_json("nodes") if node["name"] == "n1")
    assert (node["gpus"], node["gpus_used"], node["memory_used"]) == (2, 2, 200 * MEBIBYTE)
    assert re.search(r"n1 .* 200M/64G +2/2", ssh_env.run_cli("nodes").stdout)
    rejected = ssh_env.run_cli("run", "--nodes=n1", "--gpus=3", "true", expected_exit_code=2)
    assert "it needs 3 GPUs, and no node has more than 2" in rejected.stderr

    ssh_env.write_file("go", "")
    ssh_env.run_cli("wait", job_id)
    subjobs = ssh_env.run_cli_json("status", job_id)["subjobs"]
    assigned = [f"{subjob['node']}-{subjob['gpu_ids'][0]}" for subjob in subjobs]
    assert sorted(assigned) == sorted(ssh_env.read_lines("devices"))
    assert {(item["cpus"], item["memory"], item["gpus"]) for item in subjobs} == {
        (1, 100 * MEBIBYTE, 1)
    }


def test_memory_limit_holds_with_the_link_down_and_a_retry_grows(ssh_env):
    ssh_env.write_config(nodes={"n1": {"slots": 2, "memory": "8G"}})
    program = ssh_env.write_file("forking.py", FORKING_PROGRAM)
    options = "--nodes=n1", "--memory=100M", "--retries=1", "--retry-delay=0", "--retry-growth=3"
    for name in ("sharing", "copying"):
        ssh_env.submit_detached("run", *options, "--", sys.executable, "-S", program, name)
        wait_until(lambda name=name: len(ssh_env.read_lines(f"{name}.pids")) == 4)
    sharing_pids, copying_pids = (
        list(map(int, ssh_env.read_lines(f"{name}.pids"))) for name in ("sharing", "copying")
    )

    ssh_env.sshd.stop()
    ssh_env.sshd.kill_sessions()
    ssh_env.wait_for_state(2, "unknown")
    ssh_env.write_file("copy", "")
    wait_until(lambda: not any(map(is_process_alive, copying_pids)))
    assert all(map(is_process_alive, sharing_pids))

    ssh_env.sshd.start()
    ssh_env.write_file("go", "")
    ssh_env.run_cli("wait", 1, 2)
    shared, retried = (ssh_env.run_cli_json("status", key)["subjobs"][0] for key in (1, 2))
    assert (shared["attempt"], retried["attempt"], retried["memory"]) == (1, 2, 300 * MEBIBYTE)
    assert 40 * MEBIBYTE < shared["peak_memory"] < 100 * MEBIBYTE
    assert shared["cpu_time"] > 0
    first_attempt = ssh_env.run_cli("report", "--attempt=1", 2).stdout
    assert re.search(r"Memory limit exceeded: used [\d.]+M of 100M", first_attempt)
