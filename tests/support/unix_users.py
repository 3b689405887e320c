"""Clients that run as other Unix users, under accounts that every Linux system has."""

import grp
import json
import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

from gridtui.formats.json_records import encode_record
from gridtui.protocol.requests import PROTOCOL_VERSION, RequestEnvelope
from tests.support.prerequisites import require_prerequisite

OPERATOR, VIEWER, UNLISTED_USER = "daemon", "bin", "nobody"
# The script has imported all that it needs before it drops every privilege.
_SENDER_SCRIPT = """
import os, socket, sys
path, uid, gid = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.setgroups([]), os.setgid(gid), os.setuid(uid)
for request in sys.stdin.buffer:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as response:
        connection.connect(path)
        try:
            connection.sendall(request)
        except OSError:
            pass
        line = response.readline()
        if line.startswith(b"*"):
            response.read(int(line[1:]))
            line = response.readline()
        sys.stdout.buffer.write(line)
"""


class SharedEngine:
    """A directory that other users can reach, for the shared socket of `cli_env`'s engine."""

    def __init__(self, cli_env):
        require_prerequisite(os.getuid() == 0, "root, to run clients as other users")
        self._cli_env = cli_env
        self._directory = tempfile.TemporaryDirectory(prefix="gridtui-shared-", dir="/tmp")
        os.chmod(self._directory.name, 0o755)
        self.socket_path = Path(self._directory.name, "gridtui.sock")
        self.access_table = {
            "socket": str(self.socket_path),
            "viewers": [f"@{grp.getgrgid(pwd.getpwnam(VIEWER).pw_gid).gr_name}"],
            "operators": [OPERATOR],
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._directory.cleanup()

    def build_cli_options(self, user) -> dict:
        """Return the options with which `run_cli` or `start_cli` runs as `user`."""
        # The capability lets `user` read an interpreter or a checkout in a private directory.
        capabilities = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        ids = [f"--reuid={user}", f"--regid={pwd.getpwnam(user).pw_gid}", "--clear-groups"]
        home = Path(self._directory.name, user)
        home.mkdir(exist_ok=True)
        os.chown(home, pwd.getpwnam(user).pw_uid, -1)
        env = dict.fromkeys(self._cli_env.state_directory.to_environ(), "") | {
            "GRIDTUI_SITE_CONFIG": os.devnull,
            "GRIDTUI_ENGINE": str(self.socket_path),
            "HOME": str(home),
        }
        return {"command_prefix": ["setpriv", *ids, *capabilities], "env": env}

    def run_cli(self, user, *arguments, **options):
        return self._cli_env.run_cli(*arguments, **self.build_cli_options(user), **options)

    def send_requests(self, user, *requests, agent_path=None) -> list[tuple[str, object]]:
        """Send each request as `user`. Return its error code or "ok", and its first response."""
        account = pwd.getpwnam(user)
        arguments = map(str, (self.socket_path, account.pw_uid, account.pw_gid))
        envelopes = (RequestEnvelope(request, agent_path) for request in requests)
        output = subprocess.check_output(
            [sys.executable, "-I", "-S", "-c", _SENDER_SCRIPT, *arguments],
            input="".join(f"{PROTOCOL_VERSION} {encode_record(item)}\n" for item in envelopes),
            text=True,
            timeout=150,
        )
        lines = [(line[0], json.loads(line[1:])) for line in output.splitlines()]
        assert len(lines) == len(requests), output
        return [("ok" if status == "+" else body["code"], body) for status, body in lines]
