"""A script that emulates the commands of Torque 6.1 or OpenPBS 23.06 with default settings.

Usage: fake_pbs.py SCHEDULER STATE_DIRECTORY COMMAND [ARGUMENT]...

Each job is a file ID.job that holds its attributes. A job starts immediately, unless the state
directory has a file named "paused". In that case "sh ID.run" runs the job. A file named "unchecked"
delays the check of wall times. Torque keeps a job that has ended, in state C. PBS Pro purges it.
"""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
lazy import shlex
lazy import signal
lazy import subprocess

scheduler_name, directory, command, *arguments = sys.argv[1:]
directory = Path(directory)
IS_PBS_PRO = scheduler_name == "pbspro"
ARRAY_OPTION = "-J" if IS_PBS_PRO else "-t"
KILL_DELAY_SECONDS = 2
POLL_SECONDS = 0.05
CPUS_PER_HOST = 4
OPTION_PATTERNS = {
    "-N": r"[A-Za-z][\w.-]*",
    "-S": r"/bin/\w+",
    "-j": "oe",
    "-o": "/dev/null",
    "-r": "[yn]",
    "-q": r"\w+",
    "-A": r"\w+",
    "-W": r"depend=afterany(array)?:\S+",
    ARRAY_OPTION: r"0-[1-9][0-9]*(%[0-9]+)?",
    "-l": r"walltime=\d+:\d\d:\d\d|mem=\d+[mg]b|"
    + (r"select=\d+(:\w+=\w+)*|ngpus=\d+" if IS_PBS_PRO else r"nodes=\w+(:[\w=]+)*|procs=\d+"),
}


def parse_script(script):
    """Return the options of a batch script, and the resources of its -l options."""
    options, resources = {}, {}
    for option, value in re.findall(r"^#PBS (\S+) (.*)", script, re.M):
        if not re.fullmatch(OPTION_PATTERNS.get(option, "(?!)"), value):
            sys.exit(f"qsub: illegal {option} value")
        options[option] = value
        name, _, amount = value.partition("=")
        if option == "-l" and not (IS_PBS_PRO and name in resources):
            resources[name] = amount
    if "select" in resources:
        for name in resources.keys() & {"mem", "ngpus"}:
            sys.exit(f'qsub: "-lresource=" cannot be used with "select", resource is: {name}')
    if IS_PBS_PRO and ARRAY_OPTION in options and options.get("-r") == "n":
        sys.exit("qsub: cannot submit non-rerunable Array Job")
    return options, resources


def run_qsub(path):
    script = Path(path).read_text()
    options, resources = parse_script(script)
    dependency = options.get("-W", "").partition(":")[2]
    is_dependency_unknown = dependency and not find_job_files([dependency])
    if is_dependency_unknown and not IS_PBS_PRO:
        sys.exit("qsub: submit error (Invalid Job Dependency)")
    number = len(list(directory.glob("*.script"))) + 1
    (directory / f"{number}.script").write_text(script)
    array_range = re.match(r"0-([0-9]+)", options.get(ARRAY_OPTION, ""))
    print(f"{number}[].server" if array_range else f"{number}.server")
    if is_dependency_unknown:
        return  # PBS Pro accepts the job, and then deletes it
    for index in range(int(array_range[1]) + 1) if array_range else [None]:
        job_id = f"{number}.server" if index is None else f"{number}[{index}].server"
        attributes = {
            "Job_Name": options["-N"] + ("" if IS_PBS_PRO or index is None else f"-{index}"),
            "job_state": "H" if dependency else "Q",
            **{f"Resource_List.{name}": amount for name, amount in resources.items()},
        }
        write_attributes(job_id, attributes)
        words = [sys.executable, "-ES", __file__, scheduler_name, str(directory), "run", job_id]
        (directory / f"{job_id}.run").write_text(f"exec {shlex.join(words)}\n")
        if not (directory / "paused").exists():
            null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(words, start_new_session=True, **null_streams)


def read_attributes(job_id):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((directory / f"{job_id}.job").read_text())
    return {}


def write_attributes(job_id, attributes):
    temp_path = directory / f"{job_id}.{os.getpid()}.tmp"
    temp_path.write_text(json.dumps(attributes))
    temp_path.replace(directory / f"{job_id}.job")


def update_attributes(job_id, **attributes):
    if current := read_attributes(job_id):
        write_attributes(job_id, current | attributes)


def end_job(job_id, exit_status):
    if IS_PBS_PRO:
        (directory / f"{job_id}.job").unlink(missing_ok=True)
    else:
        update_attributes(job_id, job_state="C", exit_status=exit_status)


def build_job_environment(job_id, resources):
    """Return a job's variables, and write its PBS_NODEFILE. Hosts are filled in order."""
    request = resources.get("select") or resources.get("nodes") or resources["procs"]
    count, *fields = request.split(":")
    chunk = dict(field.partition("=")[::2] for field in fields)
    cpu_count = int(chunk.get("ncpus" if IS_PBS_PRO else "ppn", 1))
    lines_per_chunk = int(chunk.get("mpiprocs", 1)) if IS_PBS_PRO else cpu_count
    hosts = [count]
    if count.isdigit():
        hosts = [f"n{1 + index * cpu_count // CPUS_PER_HOST}" for index in range(int(count))]
    node_file = directory / f"{job_id}.nodes"
    node_file.write_text("".join(f"{host}\n" * lines_per_chunk for host in hosts))
    environ = {"PBS_JOBID": job_id, "PBS_NODEFILE": str(node_file)}
    if IS_PBS_PRO:
        thread_count = str(chunk.get("ompthreads", cpu_count))
        environ |= dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), thread_count)
    else:
        environ |= {"PBS_NP": str(cpu_count * len(hosts)), "PBS_NUM_PPN": str(cpu_count)}
    if index := re.search(r"\[([0-9]+)\]", job_id):
        environ["PBS_ARRAY_INDEX" if IS_PBS_PRO else "PBS_ARRAYID"] = index[1]
    return environ


def signal_session(session_id, signal_number):
    subprocess.run(["pkill", f"-{signal_number}", "--session", str(session_id)])


def run_job(job_id):
    """Run a job in its own session, which is all that a qdel or the wall time kills."""
    script_path = directory / f"{re.match('[0-9]+', job_id)[0]}.script"
    options, resources = parse_script(script_path.read_text())
    dependency = options.get("-W", "").partition(":")[2]
    while any(map(is_job_live, find_job_files([dependency]))):
        time.sleep(POLL_SECONDS)
    deletion_path = directory / f"{job_id}.deleted"
    if deletion_path.exists() and not (directory / "paused").exists():
        return
    environ = os.environ | build_job_environment(job_id, resources)
    process = subprocess.Popen([options["-S"], script_path], env=environ, start_new_session=True)
    if read_attributes(job_id).get("job_state") in ("Q", "H"):
        update_attributes(job_id, job_state="R")
    hours, minutes, seconds = map(int, resources.get("walltime", "9999:00:00").split(":"))
    deadline = time.monotonic() + 3600 * hours + 60 * minutes + seconds
    exit_status = None
    while exit_status is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            exit_status = process.wait(POLL_SECONDS)
        is_overdue = time.monotonic() > deadline and not (directory / "unchecked").exists()
        if exit_status is None and (deletion_path.exists() or is_overdue):
            exit_status = 271 if deletion_path.exists() else -11
            signal_session(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(KILL_DELAY_SECONDS)
    signal_session(process.pid, signal.SIGKILL)
    end_job(job_id, exit_status)


def is_job_live(path):
    return read_attributes(path.stem).get("job_state", "C") != "C"


def find_job_files(job_ids):
    paths = sorted(directory.glob("*.job"))
    return [path for path in paths if {path.stem, get_array_job_id(path.stem)} & set(job_ids)]


def get_array_job_id(job_id):
    return re.sub(r"\[[0-9]+\]", "[]", job_id)


def run_qselect(*_):
    job_ids = [path.stem for path in directory.glob("*.job")]
    print("\n".join(set(map(get_array_job_id, job_ids) if IS_PBS_PRO else job_ids)))


def run_qstat(*arguments):
    if "-B" in arguments:
        version = "23.06.06" if IS_PBS_PRO else "6.1.3"
        size_attribute = "max_array_size" if IS_PBS_PRO else "max_job_array_size"
        print(f"Server: server\n    pbs_version = {version}\n    {size_attribute} = 3")
        return
    if "-x" in arguments:
        sys.exit("qstat: PBS is not configured to maintain job history")
    for path in find_job_files(arguments):
        print(f"Job Id: {path.stem}")
        for name, value in read_attributes(path.stem).items():
            line = f"    {name} = {value}"
            print("\n\t".join(line[offset : offset + 78] for offset in range(0, len(line), 78)))
        print()
    for job_id in arguments:
        if not job_id.startswith("-") and not find_job_files([job_id]):
            sys.exit(f"qstat: Unknown Job Id {job_id}")


def run_qdel(*job_ids):
    for path in find_job_files(job_ids):
        path.with_suffix(".deleted").touch()
        if read_attributes(path.stem).get("job_state") != "R":
            end_job(path.stem, 271)


COMMANDS = {
    "qsub": run_qsub,
    "qselect": run_qselect,
    "qstat": run_qstat,
    "qdel": run_qdel,
    "run": run_job,
}
COMMANDS[command](*arguments)
