"""Writes release_0c22ad9/ by running the `gridtui` executable of commit 0c22ad9.

    python -m tests.compatibility.generate_fixture /path/to/0c22ad9/venv/bin/gridtui

It needs `unshare` and /usr/bin/python3. It runs under `env -i` in private user, mount, PID and UTS
namespaces, so the fixture holds no path or name of the machine. /home is hidden there, so the
executable, this checkout and their interpreters must be elsewhere.

Run it only to extend the fixture. If a test fails on the existing one, a released format broke.
"""

import json
import os
import re
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

from tests.compatibility import installation as fixture
from tests.compatibility.installation import FIXTURE_DIRECTORY, Installation
from tests.support.polling import wait_until

HOME = Path(fixture.FIXTURE_HOME)
SCRATCH_DIRECTORY = Path("/home/scratch")
MARKER = b"\0gridtui-runner\0"

CONFIG = """\
history_days = 1000000

[queues.main]
nodes = ["alpha", "beta"]

[queues.maintenance]
nodes = ["spare"]

[queues.cluster]
scheduler = "slurm"
partition = "short"
account = "physics"
parallel_environment = "mpi"
directives = ["--constraint=avx2"]
setup = ["export MODULE=gcc"]
python = "python3"
spool = "/home/operator/.local/state/gridtui/batch"
max_array_size = 50
poll_interval = 0.5
command_timeout = 45
result_wait = 90

[resources]
db = 2

[nodes.local]
slots = 4
"""
NODE_SLOTS = {"alpha": 2, "beta": 2, "spare": 2, "live": 1, "slow": 1}
# These replace the interpreter of a node, to record its input or to cut off its output.
INTERPRETER_WRAPPERS = {
    "live": f'tee {SCRATCH_DIRECTORY}/input | python3 "$@"',
    "slow": 'python3 "$@" | { stdbuf -o0 head -c 400000; cat >/dev/null; }',
}
SCRIPTS = {
    "bin/sbatch": """\
id=$((101 + $(ls "$HOME/cluster" | grep -c script)))
cp "$2" "$HOME/cluster/$id.script"
name=$(sed -n 's/^#SBATCH --job-name=//p' "$2")
echo "$id|N/A|PENDING|Priority|$name" >"$HOME/cluster/$id.pending"
echo $id""",
    "bin/squeue": 'cat "$HOME"/cluster/*.pending 2>/dev/null || true',
    "bin/scancel": 'for id do rm -f "$HOME/cluster/$id.pending"; done',
    "bin/scontrol": "echo 'MaxArraySize = 1001'",
    "bin/sacct": "true",
    "bin/wait-for-file": """\
touch "$HOME/$1.started"
for _ in $(seq 2400); do [ -e "$HOME/$1" ] && exit; sleep 0.05; done
exit 1""",
    "project/probe.sh": """\
for round in 1 2; do
  echo "TUTHPCLIB4D:submit:$round"
  read index
  [ "$index" -lt 0 ] || echo "round $round index $index"
done""",
    "project/export.sh": 'echo rows=31 >"$GRIDTUI_OUTPUT"; echo exported',
    "project/load.sh": 'echo "$@"; [ -e repaired ]',
    "project/unlock.sh": 'echo "flow $GRIDTUI_FLOW_STATE"',
    "project/settings.sh": """\
echo "$1|$REGION|$SUBMITTER_VARIABLE|$(umask)|$PWD|$TEMP_DIR|$WRAPPED"
cat hosts
wait-for-file just-exec
exit 4""",
    "project/tool.sh": """\
echo "before $1"
wait-for-file running
echo "after $1"
cat "$1" >copy.txt
exit 7""",
}
DATA_FILES = {
    "jan.csv": "1\n",
    "feb.csv": "2\n",
    "close.placement": "FORMATID=0101\nEAST,alpha\n",
    "active.placement": "FORMATID=0101\nA,beta;3\nB,spare;3\nC,spare;0\n",
    "group.placement": "FORMATID=0102\nA,,,*\nB,,,*\n*=alpha,beta\n",
    "close.toml": r"""
kind = "grid"
name = "close"
pre = "printf 'FORMATID=0202\\nA,5,db,alpha,beta;0:x\\nB,,,alpha;3:y\\nC,,,beta;2\\nD,,,beta;1\\n'"
post = "cat"
retries = 1
retry_delay = 0
error_threshold = 1
datainfo_delimiter = ":"
env = { MONTH = "2027-01" }

[[steps]]
name = "load"
command = '''echo "$MONTH $UGPSM_DATAID $UGPSM_DATAINFO02"
[ -e repaired ] || exit $UGPSM_DATAINFO'''

[[steps]]
name = "total"
command = ["true"]
rep = "none"
out = "none"
""",
    "nightly.flow": """\
export > load(export:rows:count, export:_result:text) > publish ! unlock
{"export": {"class": "export.sh"},
 "load": {"class": "load.sh", "exec": "daily", "kv": {"table": "sales"}, "node": "alpha"},
 "publish": {"class": "export.sh"}, "unlock": {"class": "unlock.sh"}}
""",
}
HELD_JOB_SETTINGS = {
    "name": "settings",
    "np": 2,
    "queue": "maintenance",
    "dir": f"{HOME}/project",
    "env": "REGION=é",
    "priority": 40,
    "temp": "$dir/scratch",
    "out": "$dir/settings.out",
    "rep": "$dir/settings.rep",
    "time-limit": "1h",
    "cancel-wait-time": 3,
    "warning-threshold": 2,
    "error-threshold": 4,
    "retries": 2,
    "retry-delay": 1,
    "max-failures": 5,
    "max-running": 3,
    "node-wait-time": 120,
    "hook-time-limit": 100,
    "just-exec-delay": 0.01,
    "notify": 'touch "$HOME/notified"',
    "exec-line": "env WRAPPED=yes $task",
    "pre-exec": "echo pre_exec",
    "just-exec": 'touch "$HOME/just-exec"',
    "kill-script": "echo kill_script",
    "post-exec": "echo post_exec $status",
    "exec-write": "operator: began",
    "post-exec-write": "operator: ended",
    "use-file": "$dir/hosts",
    "file-head": "head",
    "file-line": "$node $count",
    "file-tail": "tail",
}


def enter_neutral_environment():
    socket.sethostname("login1")
    subprocess.run(["mount", "-t", "tmpfs", "home", "/home"], check=True)
    SCRATCH_DIRECTORY.mkdir()
    overlays = {
        Path("/etc/passwd"): f"operator:x:0:0::{HOME}:/bin/sh\n",
        fixture.BOOT_ID_PATH: f"{fixture.FIXTURE_BOOT_ID}\n",
    }
    for target, text in overlays.items():
        (SCRATCH_DIRECTORY / target.name).write_text(text)
        subprocess.run(["mount", "--bind", SCRATCH_DIRECTORY / target.name, target], check=True)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_config(*, use_wrappers):
    text = CONFIG
    for name, slot_count in NODE_SLOTS.items():
        text += f'\n[nodes.{name}]\ntransport = "local"\nslots = {slot_count}\n'
        if use_wrappers and name in INTERPRETER_WRAPPERS:
            write_script(SCRATCH_DIRECTORY / name, INTERPRETER_WRAPPERS[name])
            text += f'python = "{SCRATCH_DIRECTORY / name}"\n'
    (HOME / ".config/gridtui/config.toml").write_text(text)


def create_home():
    for name in ("bin", "cluster", "project", ".config/gridtui"):
        (HOME / name).mkdir(parents=True)
    for name, body in SCRIPTS.items():
        write_script(HOME / name, body)
    for name, text in DATA_FILES.items():
        (HOME / "project" / name).write_text(text)
    write_config(use_wrappers=True)


def submit_job(old, job_id, command, *arguments, **options):
    assert int(old.run_command(command, "--detach", *arguments, **options)) == job_id


def create_ended_jobs(old):
    run = old.run_command
    run("run", "--exec-write=operator: hello", "--post-exec=false", "--", "echo", "é", b"\xff")
    run("submit", "close.toml", expected_status=1)
    run("accept", "-m", "operator: loaded manually", "2.load:C")
    run("wait", fixture.GRID_JOB, expected_status=1)
    run("array", "--queue=main", "--independent-rounds", "./probe.sh")
    run("flow", "--name=nightly", "nightly.flow", expected_status=1)
    each_options = ["--nodes=alpha", "--send=export.sh", "--fetch=*.csv", "--temp=$home/t"]
    run("each", *each_options, "jan.csv", "--", "cat")
    run("rerun", "5.jan.csv")
    run("run", "--time-limit=0.1", "--", "sleep", "60", expected_status=1)
    run("rerun", "--node=beta", "--time-limit=0.2", "-m", "operator: retry", 6, expected_status=1)
    submit_job(old, 7, "run", "--", "sleep", "60")
    old.wait_for_states(7, "running")
    run("cancel", "-m", "operator: wrong input", 7)
    run("wait", 7, expected_status=None)
    run("run", "--deadline=0.3", "--", "sleep", "60", expected_status=None)
    run("grid", "--local", "--pre=echo FORMATID=9999", "--", "true", expected_status=116)
    run("grid", "--out=none", "--rep=none", "group.placement", "--", "true")


def create_queued_jobs(old):
    run = old.run_command
    run("nodes", "drain", "-m", "operator: disk swap", "spare")
    options = [f"--{name}={value}" for name, value in HELD_JOB_SETTINGS.items()]
    arguments = [*options, "--keep-background", "--", "./settings.sh", "a b"]
    environment = {"SUBMITTER_VARIABLE": "stored"}
    submit_job(old, fixture.HELD_JOB, "run", *arguments, environment=environment, umask=0o027)
    run("hold", "-m", "operator: until Monday", fixture.HELD_JOB)
    run("priority", 77, fixture.HELD_JOB)
    options = ["--nodes=spare", "--send=load.sh", "--temp=$home/t-$name"]
    submit_job(old, fixture.QUEUED_JOB, "each", *options, "jan.csv", "--", "cat", "load.sh", "{}")
    notify = '--notify=echo "$GRIDTUI_EVENT" >>"$HOME/notifications"'
    options = ["--max-failures=2", notify, "active.placement"]
    command = ["sh", "-c", "exit $UGPSM_DATAINFO"]
    submit_job(old, fixture.ACTIVE_GRID_JOB, "grid", *options, "--", *command)
    old.wait_for_states(fixture.ACTIVE_GRID_JOB, "failed", "queued", "queued")
    run("hold", f"{fixture.ACTIVE_GRID_JOB}.C")


def create_running_jobs(old):
    """Start work on nodes and in the batch queue, stop the engine, and let some of it end."""
    options = ["--nodes=alpha", "--post-exec-write=operator: ended with $status"]
    script = "wait-for-file ended; echo no engine; exit 5"
    submit_job(old, fixture.ENDED_UNCOLLECTED_JOB, "run", *options, "--", "sh", "-c", script)
    options = ["--nodes=live", "--send=tool.sh", "--fetch=copy.txt", "--error-threshold=7"]
    options += ["--temp=$home/running-$name", "--exec-write=operator: $name began"]
    submit_job(old, fixture.RUNNING_JOB, "each", *options, "jan.csv", "feb.csv", "--", "./tool.sh")
    options = ["--nodes=slow", "--fetch=large.bin", "--rep=none", "--temp=$home/fetch"]
    script = "head -c 700000 /dev/zero >large.bin; echo written"
    submit_job(old, fixture.FETCH_JOB, "run", *options, "--", "sh", "-c", script)
    script = "echo batch result; exit 6"
    submit_job(
        old, fixture.BATCH_UNCOLLECTED_JOB, "run", "--queue=cluster", "--", "sh", "-c", script
    )
    wait_until((HOME / "cluster/101.pending").exists)
    options = ["--queue=cluster", "--count=2", "--group-size=2", "--max-jobs=1", "--cpus=2"]
    options += ["--max-running-jobs=1", "--walltime=2h", "--memory=1", "--after=55"]
    script = 'wait-for-file batch-$GRIDTUI_INDEX; echo "$GRIDTUI_INDEX $MODULE $SUBMITTER_VARIABLE"'
    environment = {"SUBMITTER_VARIABLE": "stored"}
    arguments = [*options, "sh", "-c", script]
    submit_job(old, fixture.BATCH_PENDING_JOB, "array", *arguments, environment=environment)
    wait_until(lambda: old.get_subjobs(fixture.BATCH_PENDING_JOB)[0]["batch_job"])
    old.wait_for_states(fixture.RUNNING_JOB, "running", "queued")
    wait_until(lambda: list(old.state_directory.glob(f"freight/{fixture.FETCH_JOB}/arrival-*")))
    old.run_command("engine", "stop")

    (journal,) = old.state_directory.glob("runners/alpha-*/journal")
    end_count = journal.read_text().count('["ended"')
    (HOME / "ended").touch()
    wait_until(lambda: journal.read_text().count('["ended"') > end_count)
    assert old.start_batch_job(fixture.BATCH_UNCOLLECTED_JOB).wait() == 0
    for name in ("cluster/101.pending", "ended", "ended.started", "running.started"):
        (HOME / name).unlink()


def create_drafts(old):
    def has_draft(text):
        return any(text in path.read_bytes() for path in old.state_directory.glob("drafts/*"))

    with old.open_console("close.placement") as console:
        console.wait_for_text("EAST")
        # Down twice, a bracketed paste, and then a typo that is corrected.
        console.send_keys("\x1b[B\x1b[B\x1b[200~WEST,beta;é\x1b[201~x\x7f!")
        console.wait_until(lambda: has_draft(b"!"))
    with old.open_console() as console:
        console.wait_for_text("settings")
        console.send_keys("F")
        time.sleep(1)
        console.send_keys("\x1b[200~extract>transform,audit\x1b[201~!Z")
        console.wait_until(lambda: has_draft(b"Z"))


def describe_file(path):
    """Return the entry of files.json for `path`."""
    status = path.stat()
    entry = {"mode": f"{stat.S_IMODE(status.st_mode):o}", "mtime_ns": status.st_mtime_ns}
    if path.is_dir():
        return entry | {"directory": True}
    if path.name == "runner.zip":
        save_runner_source(path)
        return entry | {"copy_of": "runner.zip"}
    data = path.read_bytes()
    if data and not any(data):
        return entry | {"zero_bytes": len(data)}
    if data and path.parent.parent.name == "batch" and path.suffix in (".in", ".out"):
        prefix = MARKER.decode() if data.startswith(MARKER) else ""
        return entry | {"prefix": prefix, "frames": fixture.decode_frames(data[len(prefix) :])}
    return entry | {"lines": os.fsdecode(data).splitlines(keepends=True)}


def save_runner_source(path):
    with (
        zipfile.ZipFile(path) as source,
        zipfile.ZipFile(FIXTURE_DIRECTORY / "runner.zip", "w") as destination,
    ):
        for member in source.infolist():
            if member.filename.endswith(".py"):
                destination.writestr(member, source.read(member))


def save_json(name, entries):
    """Write the dict or list `entries` with one entry a line."""
    if isinstance(entries, dict):
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        text = "{\n" + ",\n".join(lines) + "\n}\n"
    else:
        text = "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
    (FIXTURE_DIRECTORY / name).write_text(text)


def save_fixture(old):
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    with closing(sqlite3.connect(old.state_directory / "store.sqlite")) as database:
        statements = ["PRAGMA user_version = 1;", *database.iterdump(), ""]
    (FIXTURE_DIRECTORY / "store.sql").write_text("\n".join(statements), encoding="utf-8")
    excluded = re.compile(r"/(store\.sqlite.*|engine\.\w+|start\.lock|socket|lock|log|code/.*)$")
    paths = [path for path in sorted(HOME.rglob("*")) if not excluded.search(str(path))]
    save_json("files.json", {str(path.relative_to(HOME)): describe_file(path) for path in paths})
    # The first line of a runner's input gives the size of the bootstrap payload that follows it.
    first_line, data = (SCRATCH_DIRECTORY / "input").read_bytes().split(b"\n", 1)
    payload_size = int(re.search(rb"len\(b\)<(\d+)", first_line)[1])
    frames = fixture.decode_frames(data[payload_size:])
    save_json("sent_frames.json", frames)


def save_expected_output(old):
    shutil.rmtree(HOME)
    old.restore_fixture()
    old.wait_for_recovery()
    queries = ["status --json --all", "nodes --json", "events --json"]
    queries += [f"status --json {job_id}" for job_id in range(1, fixture.BATCH_PENDING_JOB + 1)]
    queries += [f"report {target}" for target in (1, 2, 4, 5, 7, "--attempt=1 6")]
    queries += [f"logs {target}" for target in (1, "--attempt=1 2.load:B", "3.r2:1", "5.jan.csv")]
    output = {query: old.run_command(*query.split()) for query in queries}
    for query, text in output.items():
        output[query] = json.loads(text) if "--json" in query else text
    save_json("expected.json", output)


def generate_fixture(executable):
    enter_neutral_environment()
    create_home()
    old = Installation(executable, HOME)
    old.environment["GRIDTUI_OPERATOR"] = "alice"
    create_ended_jobs(old)
    create_queued_jobs(old)
    create_drafts(old)
    create_running_jobs(old)
    old.kill_processes()
    write_config(use_wrappers=False)
    save_fixture(old)
    save_expected_output(old)


if __name__ == "__main__":
    if os.getpid() == 1:
        generate_fixture(sys.argv[1])
    else:
        unshare = ["unshare", "--map-root-user", "--uts", "--pid", "--mount-proc", "--kill-child"]
        python = [sys.executable, "-X", "utf8", "-m", __spec__.name, os.path.abspath(sys.argv[1])]
        os.execvp("env", ["env", "-i", "PATH=/usr/bin:/bin", *unshare, *python])
