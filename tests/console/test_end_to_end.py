"""The installed console, in a real pseudo-terminal, on a real engine."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.cli_environment import (
    GRIDTUI_EXECUTABLE,
    CliEnvironment,
    is_process_alive,
    wait_until,
)
from tests.support.pseudo_terminal import PseudoTerminal

ESCAPE = "\x1b"
ENTER = "\r"
BACKSPACE = "\x7f"


def encode_ctrl(letter):
    return chr(ord(letter) & 31)


def start_console(cli_env, *arguments, size=(80, 24), **env):
    env = cli_env.env | {"LC_ALL": "C.UTF-8"} | env
    return PseudoTerminal([GRIDTUI_EXECUTABLE, *arguments], env, cli_env.work_directory, size)


def parse_countdown(screen):
    return int(re.findall(r"SIGKILL in (\d+) s", screen)[0])


def test_edit_submit_rerun_and_cancel_by_keyboard_over_ssh(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n[1-2]": {"slots": 3}}, defaults={"cancel_wait_time": 600})
    path = cli_env.write_file(
        "night.placement", "FORMATID=0101\nGOOD，n1\nBAD1,n1\nBAD2,n2\nTRAP,n2\n"
    )
    cli_env.write_script(
        "work.sh",
        """case $UGPSM_DATAID in
        GOOD) echo first half; until [ -e go ]; do sleep 0.05; done; echo second half ;;
        BAD*) [ -e fixed ] || exit 3 ;;
        TRAP) trap '' TERM; touch trapped; exec sleep 600 ;;
        esac""",
    )
    with start_console(cli_env, path.name) as terminal:
        terminal.wait_for_text("full-width comma")
        terminal.press_and_wait(encode_ctrl("n") + encode_ctrl("t"), "valid")
        terminal.press_keys(encode_ctrl("s"))
        wait_until(lambda: "GOOD,n1" in path.read_text())
        assert not cli_env.state_directory.socket_path.exists()

        terminal.press_and_wait(encode_ctrl("r"), "New job", "night.placement")
        terminal.press_and_wait("./work.sh" + encode_ctrl("r"), "Dry run")
        terminal.press_and_wait(ENTER, "Subjobs of 1", "TRAP")
        terminal.press_and_wait(ENTER, "first half", "following")
        cli_env.write_file("go", "")
        terminal.wait_for_text("second half")
        terminal.press_and_wait("\t\tz", "Exit code: 0", "Attempt: 1")
        terminal.press_and_wait(ESCAPE, "─ Timeline")

        terminal.press_and_wait(ESCAPE, "Subjobs of 1")
        terminal.press_and_wait("f", "2 of 4", "exit status 3")
        cli_env.write_file("fixed", "")
        terminal.press_and_wait("r" + encode_ctrl("a"), "Rerun 2 subjobs?", "1.BAD1, 1.BAD2")
        terminal.press_and_wait("table unlocked" + ENTER, "0 of 4")
        terminal.press_and_wait(ESCAPE, "✔ 3", "TRAP")

        wait_until((cli_env.work_directory / "trapped").exists)
        terminal.press_and_wait("Gx", "Cancel subjob 1.TRAP?")
        terminal.press_and_wait(ENTER, "SIGKILL in")
        initial_seconds = parse_countdown(terminal.get_screen_text())
        terminal.wait_until(lambda screen: parse_countdown(screen) < initial_seconds)
        terminal.press_keys("q")
        assert terminal.wait_for_exit() == 0

    with start_console(cli_env) as terminal:
        terminal.press_and_wait("", "SIGKILL in", "✔ 3")
        terminal.press_and_wait("4", "table unlocked", "operator")
        terminal.press_and_wait("1" + ENTER + "GX", "Kill subjob 1.TRAP?")
        terminal.press_and_wait(ENTER, "⊘ cancelled")
    rows = cli_env.get_subjob_rows(1)
    assert {name: (row.state, row.attempt_count) for name, row in rows.items()} == {
        "GOOD": ("succeeded", 1),
        "BAD1": ("succeeded", 2),
        "BAD2": ("succeeded", 2),
        "TRAP": ("cancelled", 1),
    }


def test_new_host_key_is_accepted_in_console(ssh_env):
    ssh_env.sshd.known_hosts_path.write_text("")
    ssh_config = ssh_env.sshd.ssh_config_path
    ssh_config.write_text("StrictHostKeyChecking ask\n" + ssh_config.read_text())
    ssh_env.write_config(queues={"main": {"nodes": ["n1"]}})
    with start_console(ssh_env) as terminal:
        terminal.wait_for_text("No jobs yet")
        terminal.press_and_wait("3/n1" + ENTER, "1 of")
        terminal.press_and_wait("l", "Log in to n1", "SHA256:")
        terminal.press_and_wait("yes" + ENTER, "● up")
    assert ssh_env.sshd.known_hosts_path.read_text()


def test_crashed_engine_is_restarted_but_stopped_engine_is_not(cli_env):
    cli_env.submit_detached("run", "--", "sleep", "600")
    with start_console(cli_env) as terminal:
        terminal.wait_for_text("● running")
        cli_env.run_cli("engine", "stop")
        terminal.wait_for_text("The engine has stopped")
        assert not cli_env.run_cli_json("engine", "status", expected_exit_code=None)["running"]
        terminal.press_keys("E")
        terminal.wait_until(lambda screen: "The engine" not in screen)
        cli_env.kill_engine()
        wait_until(
            lambda: cli_env.run_cli_json("engine", "status", expected_exit_code=None)["running"],
            "a new engine",
        )
        cli_env.run_cli("cancel", "--now", "1")
        terminal.wait_until(lambda screen: "The engine" not in screen and "cancelled" in screen)


def test_hangup_exits_console_and_jobs_continue(cli_env):
    cli_env.submit_detached(
        "run", "--", cli_env.write_script("print_loop.sh", "while date +%N; do sleep 0.02; done")
    )
    with start_console(cli_env) as terminal:
        terminal.wait_for_text("● running")
        terminal.press_and_wait("f/" + encode_ctrl("u") + ENTER, "Subjobs of 1")
        terminal.wait_until(lambda screen: "Filter" in screen and "/state" not in screen)
        terminal.press_and_wait(ENTER, "following")
        terminal.hang_up()
        assert terminal.process.wait(30) == 0
    assert set(cli_env.get_subjob_states(1).values()) == {"running"}


def test_elapsed_time_update_does_not_resend_screen(cli_env):
    cli_env.submit_detached("run", "--", "sleep", "600")
    with start_console(cli_env, size=(160, 50)) as terminal:
        terminal.press_and_wait("", "● running", "Output of 1")
        terminal.press_and_wait("\r\r", "─ Timeline", "No output yet", "started")

        def measure_next_update():
            initial_bytes = terminal.received_bytes
            initial_screen = terminal.get_screen_text()
            terminal.wait_until(lambda screen: screen != initial_screen)
            return terminal.received_bytes - initial_bytes

        measure_next_update()
        assert measure_next_update() + measure_next_update() < 2000


def test_redraw_or_screen_change_clears_external_output(cli_env):
    with start_console(cli_env) as terminal:
        terminal.wait_for_text("No jobs yet")
        for key, expected_text in [
            (encode_ctrl("l"), "No jobs yet"),
            ("3", "slots in use"),
            ("?" + encode_ctrl("l"), ""),
        ]:
            Path(f"/proc/{terminal.pid}/fd/2").write_text("\x1b[20HBroadcast message")
            terminal.wait_for_text("Broadcast message")
            terminal.press_keys(key)
            terminal.wait_until(lambda screen: "Broadcast" not in screen)
            # Wait for the new screen, or drawing it would erase the next message.
            terminal.wait_for_text(expected_text)


def test_console_redraws_and_reads_keys_after_sigtstp_and_sigcont(cli_env):
    with start_console(cli_env) as terminal:
        terminal.wait_for_text("No jobs yet")
        terminal.stop_and_continue(signal.SIGTSTP)
        terminal.wait_for_text("No jobs yet")
        terminal.press_and_wait("3", "slots in use")


def test_key_burst_with_invalid_bytes_is_handled_in_order(cli_env):
    with start_console(cli_env) as terminal:
        terminal.wait_for_text("No jobs yet")
        terminal.press_keys(b"necho\xff ax" + BACKSPACE.encode() + "b 売上集計です\r".encode())
        terminal.wait_for_text("✔ succeeded")
    assert cli_env.run_cli("logs", "1").stdout == "ab 売上集計です\n"


def test_c_locale_with_no_color_renders_plain_ascii(cli_env):
    cli_env.run_cli("run", "--name", "売上", "--", "false", expected_exit_code=1)
    with start_console(cli_env, LC_ALL="C", NO_COLOR="1") as terminal:
        terminal.press_and_wait("", "x failed", "exit status 1", "+- Jobs -", "????")
        assert terminal.get_screen_text().isascii()
        cells = [cell for row in terminal.screen.buffer.values() for cell in row.values()]
        assert {cell.fg for cell in cells} | {cell.bg for cell in cells} == {"default"}
        assert terminal.screen.buffer[3][10].reverse


def test_missing_terminal_error_suggests_ssh_t(cli_env):
    assert "ssh -t" in cli_env.run_cli(expected_exit_code=2).stderr


@pytest.mark.parametrize("exit_method", ["q", "hang up"])
def test_demo_runs_jobs_and_leaves_no_files_or_processes(cli_env, exit_method):
    temp_directory = cli_env.root_directory / "tmp"
    temp_directory.mkdir()
    initial_paths = set(cli_env.root_directory.rglob("*"))
    with start_console(cli_env, "demo", size=(120, 40), TMPDIR=str(temp_directory)) as terminal:
        terminal.press_and_wait("", "stubborn", "weblog", "STORE001")
        if exit_method == "q":
            terminal.press_and_wait("f", "error: ")
            terminal.press_and_wait("r" + ENTER, "rerunning 1 subjob")
            terminal.press_keys("q")
        else:
            terminal.hang_up()
        assert terminal.wait_for_exit() == 0
    wait_until(
        lambda: (
            not [pid for pid in find_pids_using_directory(temp_directory) if is_process_alive(pid)]
        ),
        "the demo's processes to end",
    )
    assert set(cli_env.root_directory.rglob("*")) == initial_paths


def find_pids_using_directory(directory):
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(directory) in (entry / "environ").read_bytes():
                yield int(entry.name)
        except OSError:
            continue


def test_uneditable_file_is_rejected_without_traceback(tmp_path):
    with CliEnvironment(tmp_path) as cli_env:
        os.mkfifo(cli_env.work_directory / "pipe")
        with PseudoTerminal(
            [GRIDTUI_EXECUTABLE, "console", "pipe"], cli_env.env, cli_env.work_directory
        ) as terminal:
            assert terminal.wait_for_exit() == 2
            assert "pipe cannot be opened" in terminal.get_screen_text()
            assert "Error" not in terminal.get_screen_text()
