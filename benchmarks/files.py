"""File transfer: many small files compared with GNU parallel's --trc, and one large with scp."""

import os
import shlex
import shutil
import subprocess

from benchmarks.measurement import (
    measure_medians,
    open_control_masters,
    open_ssh_environment,
    read_memory_megabytes,
    report_speedup,
    report_under,
    time_call,
    write_random_file,
)
from gridtui.core.operations.request import OperationRequest
from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until

SMALL_FILE_COUNT = 500
PARALLEL_FILE_COUNT = 100
NODES = ["n1", "n2", "n3", "n4"]
LARGE_FILE_MEGABYTES = 1000
RUN_COUNT = 3


def measure_small_files(cli_env: CliEnvironment) -> None:
    names = [
        cli_env.write_file(f"{number}.csv", os.urandom(2048).hex()).name
        for number in range(SMALL_FILE_COUNT)
    ]
    script = cli_env.write_script("process.sh", 'wc -c "$1" > "$1.json"')

    def time_gridtui() -> float:
        options = ("--nodes", ",".join(NODES), "--send", script, "--fetch", "*.json")
        return time_call(lambda: cli_env.run_cli("each", *options, *names, "--", script, "{}"))

    with open_control_masters(cli_env, NODES) as options:
        command = ["parallel", "--will-cite", "--ssh", shlex.join(["ssh", *options])]
        command += ["-S", ",".join(f"2/{node}" for node in NODES), "--basefile", script]
        sample_names = names[:PARALLEL_FILE_COUNT]
        command += ["--trc", "{}.json", script, "{}", ":::", *sample_names]

        def time_parallel() -> float:
            elapsed = time_call(
                lambda: subprocess.run(
                    command, cwd=cli_env.work_directory, env=cli_env.env, check=True
                )
            )
            for name in sample_names:
                (cli_env.work_directory / f"{name}.json").unlink()
            return elapsed * SMALL_FILE_COUNT / PARALLEL_FILE_COUNT

        time_gridtui()
        durations = measure_medians({"ours": time_gridtui, "parallel": time_parallel}, RUN_COUNT)
    assert len(list(cli_env.work_directory.glob("gridtui-1/*/*.json"))) == SMALL_FILE_COUNT
    label = f"{SMALL_FILE_COUNT} small files, against --trc's rate on {PARALLEL_FILE_COUNT}"
    rates = [f"{SMALL_FILE_COUNT / seconds:.0f}/s" for seconds in durations.values()]
    report_speedup(label, *durations.values(), 10, f"({', '.join(rates)})")


def measure_large_file(cli_env: CliEnvironment) -> None:
    source_path = cli_env.work_directory / "big"
    copy_path = cli_env.root_directory / "copy"
    write_random_file(source_path, LARGE_FILE_MEGABYTES)

    def time_gridtui(command: str, *arguments: object) -> float:
        elapsed = time_call(lambda: cli_env.run_cli(command, "--nodes", "n1", *arguments))
        for directory in cli_env.work_directory.glob("gridtui-*"):
            shutil.rmtree(directory)
        return elapsed

    def time_scp(*endpoints: object) -> float:
        with open_control_masters(cli_env, ["n1"]) as options:
            command = ["scp", "-q", *options, *endpoints]
            elapsed = time_call(lambda: subprocess.run(command, check=True))
        copy_path.unlink()
        return elapsed

    time_gridtui("run", "--fetch", "small", "--", "touch", "small")
    pids = {"engine": cli_env.get_engine_pid(), "runner": cli_env.get_runner_pid("n1")}
    initial_megabytes = {name: read_memory_megabytes(pid, "VmHWM") for name, pid in pids.items()}
    durations = measure_medians(
        {
            "as each's input": lambda: time_gridtui(
                "each", "--send", cli_env.write_script("s", ""), "big", "--", "true"
            ),
            "sent to a task": lambda: time_gridtui("run", "--send", "big", "--", "true"),
            "sent to 2 subjobs": lambda: time_gridtui(
                "sweep", "--send", "big", "--param", "n=1,2", "--", "true"
            ),
            "scp upload": lambda: time_scp(source_path, f"n1:{copy_path}"),
            "fetched": lambda: time_gridtui(
                "run", "--fetch", "big", "--", "ln", source_path, "big"
            ),
            "scp download": lambda: time_scp(f"n1:{source_path}", copy_path),
        },
        RUN_COUNT,
    )
    for case in "as each's input", "sent to a task", "sent to 2 subjobs", "fetched":
        peer = "scp download" if case == "fetched" else "scp upload"
        our_rate, scp_rate = (LARGE_FILE_MEGABYTES / durations[name] for name in (case, peer))
        label = f"{LARGE_FILE_MEGABYTES / 1000:g} GB {case}, against scp"
        note = f"({our_rate:.0f} MB/s, {scp_rate:.0f} MB/s)"
        min_ratio = 0.5 if case == "fetched" else 0.7
        report_speedup(label, durations[case], durations[peer], min_ratio, note)
    for name, pid in pids.items():
        growth = read_memory_megabytes(pid, "VmHWM") - initial_megabytes[name]
        report_under(f"  growth of the {name}'s peak memory", growth, 32, "MB")
    for arguments in (
        ("--send", "big", "--", "true"),
        ("--fetch", "big", "--", "ln", source_path, "big"),
    ):
        slowest = max(time_cancel_during_transfer(cli_env, arguments) for _ in range(RUN_COUNT))
        report_under(f"  slowest cancel on that node, during {arguments[0]}", slowest, 0.5, "s")


def time_cancel_during_transfer(cli_env: CliEnvironment, arguments: tuple[object, ...]) -> float:
    """Return the seconds to cancel one job while `run` with `arguments` transfers a file."""
    sleep_job = cli_env.submit_detached("run", "--nodes", "n1", "--", "sleep", "600")
    cli_env.wait_for_state(sleep_job, "running")
    transfer_job = cli_env.submit_detached("run", "--nodes", "n1", *arguments)
    wait_until(
        lambda: cli_env.client.get_job(transfer_job).job.transfer_progress, "transfer progress"
    )

    def cancel_sleep_job() -> None:
        cli_env.client.run_operation(OperationRequest("cancel", (sleep_job,)))
        cli_env.wait_for_state(sleep_job, "cancelled")

    elapsed = time_call(cancel_sleep_job)
    assert cli_env.client.get_job(transfer_job).job.ended_at is None
    cli_env.run_cli("cancel", "--now", transfer_job)
    cli_env.run_cli("wait", transfer_job, expected_exit_code=None)
    return elapsed


def main() -> None:
    for measure in (measure_small_files, measure_large_file):
        with open_ssh_environment("Subsystem sftp internal-sftp") as cli_env:
            cli_env.write_config(nodes={"n[1-4]": {"slots": 2}})
            measure(cli_env)


if __name__ == "__main__":
    main()
