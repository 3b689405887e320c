"""Two hosts, n1 and n2, in private namespaces that are connected only to each other."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES_BY_HOST = {"n1": "10.9.0.1", "n2": "10.9.0.2"}
# A copy of another test's FUSE mount would keep its server from exiting.
_SETUP_SCRIPT = """
umount --all --lazy --no-mtab --types fuse
hostname "$1" && mount --bind "$2" /etc/hosts && ip link set lo up && echo ready && exec cat
"""


@contextmanager
def create_two_hosts(directory: Path, search_path: str):
    """Create the hosts, and the programs `directory`/on-HOST that run a command on each."""
    hosts_file = directory / "hosts"
    entries = {"localhost": "127.0.0.1"} | ADDRESSES_BY_HOST
    hosts_file.write_text("".join(f"{address} {host}\n" for host, address in entries.items()))
    env = {"PATH": search_path}
    with ExitStack() as stack:
        pids = []
        for host in ADDRESSES_BY_HOST:
            # The namespaces last until this process reads the end of its input.
            command = ["unshare", "-num", "sh", "-c", _SETUP_SCRIPT, "sh", host, hosts_file]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            assert process.stdout.readline() == b"ready\n"
            pids.append(process.pid)
            program = directory / f"on-{host}"
            program.write_text(
                f'#!/bin/sh\nexec nsenter -t {process.pid} -n -u -m -W "$PWD" "$@"\n'
            )
            program.chmod(0o755)
        link = f"ip link add eth0 type veth peer name eth0 netns {pids[1]}"
        subprocess.run([directory / "on-n1", *link.split()], env=env, check=True)
        for host, address in ADDRESSES_BY_HOST.items():
            script = f"ip address add {address}/24 dev eth0 && ip link set eth0 up"
            subprocess.run([directory / f"on-{host}", "sh", "-c", script], env=env, check=True)
        yield
