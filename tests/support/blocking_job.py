"""A grid job whose subjobs record their runs, and block until the test releases them."""

from tests.support.polling import wait_until

_SCRIPT = """\
echo $$ >$UGPSM_DATAID.pid; echo $UGPSM_DATAID >>runs
until [ -e go ] || [ -e $UGPSM_DATAID.go ]; do sleep 0.03; done
echo $UGPSM_DATAID >>ends; exit ${UGPSM_DATAINFO:-0}"""


def submit_job(cli_env, *lines, options=()) -> str:
    """Submit the placement `lines`, and return the job ID. A line's info is its exit status."""
    return cli_env.submit_detached(
        "grid",
        cli_env.write_placement(*lines),
        *options,
        "--",
        cli_env.write_script("blocking", _SCRIPT),
    )


def wait_until_running(cli_env, job_id, *names) -> list[int]:
    """Wait until the subjobs `names` have started and are reported running; return their pids."""
    for name in names:
        cli_env.wait_for_state(f"{job_id}.{name}", "running")
    wait_until(lambda: set(names) <= set(cli_env.read_lines("runs")))
    return [int(cli_env.read_lines(f"{name}.pid")[0]) for name in names]


def release_subjobs(cli_env, *names):
    """Unblock the subjobs `names` and wait for them to end. With no names, unblock all."""
    for file_name in [f"{name}.go" for name in names] or ["go"]:
        cli_env.write_file(file_name, "")
    wait_until(lambda: set(names) <= set(cli_env.read_lines("ends")))


def list_started_subjobs(cli_env) -> list[str]:
    """Return the sorted names of the started subjobs, with one entry for each run."""
    return sorted(cli_env.read_lines("runs"))
