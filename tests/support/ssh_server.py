"""A real sshd on loopback, with its own keys and home directory."""

import os
import pwd
import shlex
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tests.support.prerequisites import require_prerequisite
from tests.support.process_stats import signal_processes

SSHD_EXECUTABLE = "/usr/sbin/sshd"
LATEST_OPENSSH_DIRECTORY = Path(__file__).parents[2] / ".tools/openssh/bin"
FAST_KEX_OPTION = "KexAlgorithms curve25519-sha256,curve25519-sha256@libssh.org"
"""ssh's default key exchange takes longer than the rest of a test."""


def generate_key(
    path: Path, key_type: str = "ed25519", *options: str, passphrase: str = ""
) -> Path:
    command = ["ssh-keygen", "-q", "-t", key_type, "-N", passphrase, "-C", "", "-f", path, *options]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    return path


def read_public_key(key_path: Path) -> str:
    return Path(f"{key_path}.pub").read_text().strip()


class SshServer:
    """An sshd process. `ssh -F ssh_config_path ANY_NAME` logs in to it.

    Args:
        directory: Holds the keys, the configuration, the log and the sessions' home directory.
        options: Lines for sshd_config, which override the defaults.
        hidden_directories: Each is an empty tmpfs for sessions, until the server stops.
        bind_mounts: Sessions see each value at the path that is its key.
        command_prefix: A wrapper command that starts sshd.
        executable: The absolute path of sshd.
    """

    def __init__(
        self,
        directory: Path,
        *,
        options: Sequence[str] = (),
        hidden_directories: Sequence[Path] = (),
        bind_mounts: Mapping[str, Path] | None = None,
        command_prefix: Sequence[str] = (),
        executable: str = SSHD_EXECUTABLE,
    ):
        require_prerequisite(os.path.exists(executable), f'{executable} ("make test" installs it)')
        self._executable = executable
        self.directory = directory = directory.absolute()
        self.home_directory = directory / "home"
        self.ssh_config_path = directory / "ssh_config"
        self.known_hosts_path = directory / "known_hosts"
        self.authorized_keys_path = directory / "authorized_keys"
        self.log_path = directory / "sshd.log"
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self.port = 0
        self._options = options
        self._command_prefix = command_prefix
        self._mounts = [["-t", "tmpfs", "tmpfs", str(path)] for path in hidden_directories]
        self._mounts += [["--bind", str(src), dst] for dst, src in (bind_mounts or {}).items()]
        self._process = None
        self._suspended_pids = []
        self.home_directory.mkdir(parents=True, exist_ok=True)
        (directory / "temp").mkdir(exist_ok=True)
        # sshd starts sessions in the account's real home, regardless of HOME.
        (self.home_directory / ".bashrc").write_text("cd\n")
        self.host_key_path = generate_key(directory / "host_key")
        self.identity_path = generate_key(directory / "identity")
        self.authorized_keys_path.write_text(read_public_key(self.identity_path) + "\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self):
        """Start sshd. A restart uses the same port."""
        if not self.port:
            self._reserve_port()
            self._write_config_files()
        if os.getuid() == 0:
            # The privilege separation directories of Debian's build and of conda-forge's.
            for directory in "/run/sshd", "/var/empty":
                Path(directory).mkdir(mode=0o755, exist_ok=True)
        self.log_path.write_text("")
        config_path = self.directory / "sshd_config"
        command = [self._executable, "-D", "-f", str(config_path), "-E", str(self.log_path)]
        with self.log_path.open("a") as log:
            self._process = subprocess.Popen(
                [*self._command_prefix, *self._wrap_with_mounts(command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 60
        while "Server listening" not in self.log_path.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"sshd did not start: {self.log_path.read_text()}")
            time.sleep(0.005)

    def stop(self):
        """Kill sshd and its connections. The processes that sessions started keep running."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)
            self.kill_sessions()
            self._process.kill()
            self._process.wait()

    def kill_sessions(self):
        signal_processes(self.list_session_pids(), signal.SIGKILL)
        self._suspended_pids = []

    def suspend_sessions(self):
        """Send SIGSTOP to the open connections' processes. New connections are still served."""
        self._suspended_pids = self.list_session_pids()
        signal_processes(self._suspended_pids, signal.SIGSTOP)

    def resume_sessions(self):
        signal_processes(self._suspended_pids, signal.SIGCONT)
        self._suspended_pids = []

    def list_session_pids(self) -> list[int]:
        """Return the pids of the sshd processes that serve this server's connections."""
        pids = [self.pid]
        for parent_pid in pids:
            with suppress(OSError):
                children = Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text()
                for child_pid in children.split():
                    with suppress(OSError):
                        if Path(f"/proc/{child_pid}/comm").read_text().startswith("sshd"):
                            pids.append(int(child_pid))
        return pids[1:]

    def _reserve_port(self):
        # A bound socket that does not listen reserves the port while sshd is stopped.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        weakref.finalize(self, self._reservation.close)

    def _wrap_with_mounts(self, command):
        if not self._mounts:
            return command
        unshare = ["unshare", "--mount"]
        if os.getuid() != 0:
            # Mounting requires root in a user namespace, but sshd must see the user's own id.
            unshare.append("--map-root-user")
            id_options = [f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
            command = ["unshare", *id_options, *command]
        require_prerequisite(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces")
        steps = [["mount", *mount] for mount in self._mounts] + [["exec", *command]]
        return [*unshare, "sh", "-c", " && ".join(map(shlex.join, steps))]

    def _write_config_files(self):
        home = self.home_directory
        state_home = home / ".local/state"
        server_lines = [
            *self._options,
            f"ListenAddress 127.0.0.1:{self.port}",
            f'HostKey "{self.host_key_path}"',
            f'AuthorizedKeysFile "{self.authorized_keys_path}"',
            f'SetEnv "HOME={home}" "XDG_STATE_HOME={state_home}" "TMPDIR={self.directory}/temp"',
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PermitUserRC no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
        ]
        client_lines = [
            "Host *",
            "HostName 127.0.0.1",
            f"Port {self.port}",
            f'IdentityFile "{self.identity_path}"',
            "IdentitiesOnly yes",
            "IdentityAgent none",
            f'UserKnownHostsFile "{self.known_hosts_path}"',
            "GlobalKnownHostsFile /dev/null",
        ]
        (self.directory / "sshd_config").write_text("\n".join(server_lines) + "\n")
        self.ssh_config_path.write_text("\n    ".join(client_lines) + "\n")
        self.known_hosts_path.write_text(
            f"[127.0.0.1]:{self.port} {read_public_key(self.host_key_path)}\n"
        )


def create_password_mounts(directory: Path, password: str) -> dict[str, Path]:
    """Return the `bind_mounts` that make a server with UsePAM accept only `password`."""
    require_prerequisite(os.getuid() == 0, "root, to check passwords")
    command = ["openssl", "passwd", "-6", "-stdin"]
    password_hash = subprocess.check_output(command, input=password.encode()).decode().strip()
    (directory / "shadow").write_text(f"root:{password_hash}:19000::::::\n")
    (directory / "pam").mkdir()
    (directory / "pam/sshd").write_text(
        "auth required pam_unix.so nodelay\n"
        "account required pam_permit.so\nsession required pam_permit.so\n"
    )
    return {"/etc/shadow": directory / "shadow", "/etc/pam.d": directory / "pam"}
