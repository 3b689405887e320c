"""The `check` command's output and exit codes."""

import json
import os
import subprocess

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE

VALID_PLACEMENT = b"FORMATID=0101\nD1,n1\n"
DUPLICATE_ID_PLACEMENT = VALID_PLACEMENT + b"D1,n2\n"


@pytest.fixture
def run_check(tmp_path):
    (tmp_path / "good").write_bytes(VALID_PLACEMENT)
    (tmp_path / "bad").write_bytes(DUPLICATE_ID_PLACEMENT)
    (tmp_path / "config.toml").touch()
    (tmp_path / "site.toml").touch()
    env = os.environ | {
        "GRIDTUI_HOME": str(tmp_path / "state"),
        "GRIDTUI_CONFIG": str(tmp_path / "config.toml"),
        "GRIDTUI_SITE_CONFIG": str(tmp_path / "site.toml"),
    }

    def run_command(*arguments, **streams):
        command = [GRIDTUI_EXECUTABLE, "check", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, **streams)

    return run_command


def test_valid_file_exits_0_and_starts_no_engine(run_check, tmp_path):
    result = run_check("good")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"good: valid\n", b"")
    assert not (tmp_path / "state").exists()


def test_warnings_alone_exit_0(run_check):
    result = run_check("-", input=VALID_PLACEMENT + b"*=n1\n")
    assert result.returncode == 0
    assert result.stdout.endswith(b"-: valid, 1 warning\n")


def test_error_is_shown_with_its_line_and_exits_1(run_check):
    result = run_check("bad", "good")
    assert result.returncode == 1
    assert result.stdout.decode().splitlines() == [
        "bad:3:1: error: data id D1 is already used on line 2",
        "  D1,n2",
        "  ^^",
        "bad: 1 error",
        "good: valid",
    ]


def test_json_has_entry_for_each_file(run_check):
    message = "data id D1 is already used on line 2"
    diagnostic = {"severity": "error", "code": "duplicate-data-id", "line": 3, "column": 1}
    assert json.loads(run_check("--json", "good", "-", input=DUPLICATE_ID_PLACEMENT).stdout) == [
        {"file": "good", "valid": True, "diagnostics": []},
        {"file": "-", "valid": False, "diagnostics": [diagnostic | {"message": message}]},
    ]


@pytest.mark.parametrize(("name", "cause"), [("absent", b"No such file"), (".", b"directory")])
def test_unreadable_file_exits_2_and_other_files_are_checked(run_check, name, cause):
    result = run_check(name, "bad")
    assert result.returncode == 2
    assert cause in result.stderr
    assert b"bad:3:1" in result.stdout


def test_unbounded_input_is_rejected(run_check):
    with open("/dev/zero", "rb") as zeros:
        result = run_check("-", stdin=zeros)
    assert result.returncode == 1
    assert b"45,088,768 bytes" in result.stdout


def test_delimiter_defaults_to_job_setting(run_check, tmp_path):
    data = b"FORMATID=0201\nD1,n1;" + b"|" * 32
    assert run_check("-", input=data).returncode == 0
    assert run_check("--datainfo-delimiter", "|", "-", input=data).returncode == 1
    assert run_check("--datainfo-delimiter", "", "-", input=data).returncode == 2
    (tmp_path / "config.toml").write_text('[defaults]\ndatainfo_delimiter = "|"\n')
    assert run_check("-", input=data).returncode == 1


def test_suffix_selects_kind_unless_as_is_given(run_check, tmp_path):
    (tmp_path / "odd.toml").write_bytes(VALID_PLACEMENT)
    assert run_check("odd.toml").returncode == 1
    assert run_check("--as", "placement", "odd.toml").returncode == 0


def test_unknown_console_names_are_warnings_at_their_lines(run_check, tmp_path):
    (tmp_path / "config.toml").write_text(
        '[console]\ntheme = "ligth"\n[console.keys]\ncancle = "x"\n"editor.svae" = "f2"\n'
        'down = "j,ctrl-n"\nup = "?, ctrl+p,+"\neditor.save = "f2"\n'
    )
    result = run_check("--json", "config.toml")
    diagnostics = json.loads(result.stdout)[0]["diagnostics"]
    assert result.returncode == 0
    assert [(entry["line"], entry["message"].partition(". W")[0]) for entry in diagnostics] == [
        (2, 'There is no theme "ligth". Did you mean "light"?'),
        (4, '[console.keys] names no action "cancle". Did you mean "cancel"?'),
        (5, '[console.keys] names no action "editor.svae". Did you mean "editor.save"?'),
        (6, '[console.keys] names no key "ctrl-n"'),
    ]
