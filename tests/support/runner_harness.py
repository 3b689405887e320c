"""A test harness that starts a real runner and acts as its engine, over pipes."""

import contextlib
import itertools
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from subprocess import PIPE

from gridtui.runner.bootstrap import payload
from gridtui.runner.shared import framing, protocol
from tests.support.cli_environment import is_process_alive, wait_until
from tests.support.runner_processes import list_worker_pids

TIMEOUT_SECONDS = 30


def summarize_result(result):
    """Return the end reason, end message and exit status of an `AttemptResult`."""
    return result.end_reason, result.end_message, result.exit_status


class RunnerTestConnection:
    """One connection to a runner: a bootstrap process and the messages received through it."""

    def __init__(self, command, bootstrap_payload, env):
        self.process = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, bufsize=0
        )
        self.received_messages = []
        self._decoder = framing.FrameDecoder()
        self._login_output = b""  # None after the protocol marker
        with contextlib.suppress(BrokenPipeError):
            self.write(bootstrap_payload)

    def write(self, data):
        while data:
            data = data[self.process.stdin.write(data) :]

    def send_messages(self, *messages):
        self.write(framing.encode_frames(messages))

    def receive_messages(self):
        """Wait for data from the runner, and append its messages to `received_messages`."""
        is_readable = select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0]
        assert is_readable, f"timed out after receiving {self.received_messages}"
        data = self.process.stdout.read(64 * 1024)
        assert data, self.read_stderr()
        if self._login_output is not None:
            self._login_output += data
            _, marker, data = self._login_output.partition(protocol.PROTOCOL_MARKER)
            if marker:
                self._login_output = None
        for tag, fields in self._decoder.feed(data):
            message = protocol.MESSAGE_TYPES[tag](*fields)
            if hasattr(message, "trace"):
                message = message._replace(trace=protocol.AttemptTrace(*message.trace))
            self.received_messages.append(message)

    def expect_message(self, message_type, /, **fields):
        """Wait for the first `message_type` with these field values, then remove and return it."""
        while True:
            for index, message in enumerate(self.received_messages):
                if type(message) is message_type and fields.items() <= message._asdict().items():
                    return self.received_messages.pop(index)
            self.receive_messages()

    def wait_until_processed(self):
        """Wait until the runner has handled every message sent so far."""
        self.send_messages(protocol.Ping(1.0))
        self.expect_message(protocol.Pong)

    def read_stderr(self):
        """Wait for the bootstrap process to exit, and return its standard error."""
        self.process.wait(TIMEOUT_SECONDS)
        return self.process.stderr.read().decode()

    def close(self):
        self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait(TIMEOUT_SECONDS)
        self.process.stderr.close()


class RunnerHarness:
    """An isolated node under `root_directory`, with methods to start its runner and attempts."""

    def __init__(self, root_directory, python_executable):
        self.base_directory = root_directory / "runners"
        self.work_directory = root_directory / "work"
        self.temp_directory = root_directory / "tmp"
        self.work_directory.mkdir()
        self.temp_directory.mkdir()
        self.python_executable = python_executable
        self.env = {
            "PATH": os.defpath,
            "HOME": str(root_directory),
            "TMPDIR": str(self.temp_directory),
            "LANG": "C",
        }
        self.node_name = "Node1"
        self.connections = []
        self._attempt_ids = itertools.count(1)

    def open_connection(self, command_prefix=(), transform_payload=lambda data: data):
        """Run the bootstrap command, and return its connection without waiting for `Hello`."""
        command = [*command_prefix, *payload.build_bootstrap_command(self.python_executable)]
        data = payload.build_bootstrap_payload("store", self.node_name, str(self.base_directory))
        connection = RunnerTestConnection(command, transform_payload(data), self.env)
        self.connections.append(connection)
        return connection

    def connect_runner(self, command_prefix=()):
        """Open a new `connection`, and wait for the runner's `hello`."""
        self.connection = self.open_connection(command_prefix)
        self.hello = self.connection.expect_message(protocol.Hello)
        return self.connection

    @property
    def runner_directory(self):
        return next(self.base_directory.glob("*-*"))

    @property
    def runner_pid(self):
        return int((self.runner_directory / "lock").read_text().split()[1])

    def list_worker_pids(self):
        return list_worker_pids(self.runner_directory)

    def kill_runner(self):
        pid = self.runner_pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_process_alive(pid))

    def build_start_messages(self, command, **overrides):
        """Return the template and start request of a new attempt.

        `command` is an argument list or a shell command. `overrides` are fields of either message.
        """
        attempt_id = next(self._attempt_ids)
        template = protocol.StepTemplate(
            template_id=attempt_id,
            job_id=7,
            queue_name="main",
            command=["sh", "-c", command] if isinstance(command, str) else command,
            working_directory=str(self.work_directory),
            umask=0o022,
            base_env=None,
            unset_env_names=[],
            env={},
            temp_path_template="",
            output_path_template="$dir/gridtui-$job/$name.out",
            report_path_template="$dir/gridtui-$job/$name.rep",
            keep_empty_output=True,
            time_limit_seconds=None,
            cancel_wait_seconds=60,
            hook_time_limit_seconds=60,
            just_exec_delay_seconds=60,
            keep_background=False,
            exec_line="$task",
            hooks={},
        )
        start = protocol.StartRequest(
            attempt_id=attempt_id,
            template_id=attempt_id,
            subjob_id=f"7.D{attempt_id}",
            subjob_name=f"D{attempt_id}",
            file_stem=f"D{attempt_id}",
            attempt_number=1,
            slot_allocations=[("n1", 1)],
            args=[],
            env={},
        )
        template_fields = {key: overrides.pop(key) for key in template._fields if key in overrides}
        return template._replace(**template_fields), start._replace(**overrides)

    def start_attempt(self, command, **overrides):
        """Send a new attempt to the runner, and return its id."""
        template, start = self.build_start_messages(command, **overrides)
        self.connection.send_messages(template, start)
        return start.attempt_id

    def wait_for_attempt_end(self, attempt_id):
        return self.connection.expect_message(protocol.AttemptResult, attempt_id=attempt_id)

    def run_attempt(self, command, **overrides):
        """Run a new attempt to its end, and return its result."""
        return self.wait_for_attempt_end(self.start_attempt(command, **overrides))

    def run_and_read_output(self, command, **overrides):
        """Run a new attempt, assert that its command exited, and return its output file's text."""
        result = self.run_attempt(command, **overrides)
        assert result.end_reason == protocol.EndReason.EXITED, result.end_message
        return Path(result.trace.output_path).read_bytes().decode("utf-8", "surrogateescape")

    def wait_for_pid_file(self, name):
        """Wait until a subjob writes a pid to the file `name`, and return the pid."""
        path = self.work_directory / name
        return int(wait_until(lambda: path.exists() and path.read_text().strip()))

    def close(self):
        """Disconnect, kill any remaining attempts, and assert that no runner logged an error."""
        for connection in self.connections:
            connection.close()
        for lock_path in self.base_directory.glob("*/lock"):
            fields = lock_path.read_text().split()
            if fields[1:] and not _wait_briefly_for_exit(int(fields[1])):
                connection = self.connect_runner()
                for attempt_id in self.hello.known_attempt_ids:
                    connection.send_messages(protocol.CancelRequest(attempt_id, "", True))
                connection.wait_until_processed()
                connection.close()
        for log_path in self.base_directory.glob("*/log"):
            assert not log_path.read_text()


def _wait_briefly_for_exit(pid):
    deadline = time.monotonic() + 0.2
    while is_process_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.002)
    return not is_process_alive(pid)
