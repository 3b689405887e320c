"""On a batch queue, files are transferred through the shared file system."""


def test_send_and_fetch_give_same_result_as_over_ssh(slurm_env):
    cli_env = slurm_env
    program = cli_env.write_script(
        "work.sh", 'ls; tr a-z A-Z < "$1" > "$1.up"; echo modified > "$1"'
    )
    for name in ("a b", "c"):
        cli_env.write_file(name, name)
    cli_env.run_cli("each", "--send", program, "--fetch", "*.up", "a b", "c", "--", program)
    result_directory = cli_env.work_directory / "gridtui-1"
    assert (result_directory / "a b/a b.up").read_text() == "A B"
    assert (cli_env.work_directory / "c").read_text() == "c"
    assert cli_env.run_cli("logs", "1.c").stdout == "c\nwork.sh\n"
    assert sorted(path.name for path in result_directory.iterdir()) == [
        name + suffix for name in ("a b", "c") for suffix in ("", ".out", ".rep")
    ]
