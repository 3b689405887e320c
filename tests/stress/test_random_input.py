"""A short, deterministic run of `make random-input`, and the sandbox that confines it."""

from tests.stress.random_input.launcher import run_python, run_session

_ESCAPE_ATTEMPTS = """
import os, pathlib, socket, subprocess, sys
from tests.stress.random_input.sandbox import enter_sandbox

outside = pathlib.Path(sys.argv[1])
os.symlink(outside, "link")
enter_sandbox(os.getcwd())
pathlib.Path("inside").write_text("allowed")
for attempt in [
    lambda: subprocess.run([sys.executable, "-c", ""]),
    lambda: os.system("true"),
    lambda: os.execv(sys.executable, ["python", "-c", ""]),
    lambda: os.kill(os.getpid(), 0),
    lambda: socket.socket(socket.AF_UNIX).connect(str(outside / "socket")),
    lambda: (outside / "new").touch(),
    lambda: pathlib.Path("link/new").mkdir(),
    lambda: pathlib.Path("inside").replace(outside / "new"),
    lambda: (outside / "existing").unlink(),
]:
    try:
        attempt()
    except PermissionError:
        print("denied")
"""


def test_random_input_reaches_every_screen_and_crashes_none():
    result = run_session(seed=1, min_step_count=150)
    last_steps = "\n".join(result.stdout.splitlines()[-15:])
    replay_command = "python -m tests.stress.random_input --seed 1 --steps 150"
    assert result.returncode == 0, f"{last_steps}\n{result.stderr}\nReplay: {replay_command}"
    assert "Seed 1 passed" in last_steps


def test_sandbox_denies_commands_connections_and_outside_writes(tmp_path):
    (tmp_path / "existing").touch()
    result = run_python("-c", _ESCAPE_ATTEMPTS, tmp_path)
    assert (result.stdout.split(), result.stderr) == (["denied"] * 9, "")
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]
