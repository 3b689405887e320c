"""Conversion of the submit form's fields to job specs and job files."""

import os
import tomllib

import pytest
import tomli_w

from gridtui.client.job_files import load_job_file
from gridtui.client.planner import build_plan
from gridtui.console.screens.submit.form import JobForm
from gridtui.errors import GridtuiError


def test_form_builds_each_job_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = JobForm(
        "a 'b c'", extra_settings="np=4 time-limit=1m MONTH='1 2' nodes=n[1-2]"
    ).to_spec()
    assert (task.command, task.np, task.env) == (("a", "b c"), 4, {"MONTH": "1 2"})
    assert (task.settings, task.nodes) == ({"time_limit": 60}, "n[1-2]")
    grid = JobForm("a | b", "x.placement").to_spec()
    assert (grid.command, grid.placement) == ("a | b", os.path.abspath("x.placement"))
    (tmp_path / "j.toml").write_text('kind = "task"\ncommand = "a"\nretries = 1\npriority = 1\n')
    job = JobForm(file_path="j.toml", name="mine", extra_settings="priority=2").to_spec()
    assert (job.name, job.settings) == ("mine", {"retries": 1, "priority": 2})


def test_form_accumulates_repeated_files_and_patterns():
    each = JobForm("wc", extra_settings="files=a files=*.csv fetch=r fetch=*.json").to_spec()
    assert (each.files, each.settings) == (("a", "*.csv"), {"fetch": ("r", "*.json")})


@pytest.mark.parametrize(
    ("form", "expected_message"),
    [
        (JobForm(), "Enter a command"),
        (JobForm("a 'b"), "no closing quotation"),
        (JobForm("a", extra_settings="retries"), "name=value"),
        (JobForm("a", extra_settings="np=many"), "np: expected an integer"),
        (JobForm("a", "j.toml"), "Leave Command empty"),
    ],
)
def test_invalid_form_raises_error(form, expected_message):
    with pytest.raises(GridtuiError, match=expected_message):
        form.to_spec()


def test_values_are_converted_to_field_types(fake_engine, tmp_path):
    (tmp_path / "j.toml").write_text('kind = "array"\ncommand = "a"\n')
    array = JobForm(
        file_path="j.toml", extra_settings="count=12 batch_memory=1.5G local=true partition=7"
    ).to_spec()
    assert (array.count, array.local, array.partition) == (12, True, "7")
    assert array.batch_memory == "1.5G"


def get_planned_paths(spec, fake_engine):
    (step,) = build_plan(spec, fake_engine.state_directory, pytest.fail).steps
    return (
        step.working_directory,
        step.settings.send,
        [subjob.input_file for subjob in step.subjob_specs],
    )


@pytest.fixture
def input_directory(fake_engine, tmp_path, monkeypatch):
    """Change to a directory with glob characters in its name. Its parent has the same files."""
    for directory in (tmp_path, cwd := tmp_path / "in [1]"):
        (directory / "csv").mkdir(parents=True)
        for name in ("csv/a.csv", "csv/b[2].csv", "tool"):
            (directory / name).touch()
        (directory / "absolute.txt").write_text(f"{directory}/csv/a.csv\n\n")
        (directory / "relative.txt").write_text(f"{directory}/tool\ncsv/a.csv\n")
        (directory / "j.toml").write_text('kind = "each"\ncommand = "wc"\nfiles = "csv/*"\n')
    monkeypatch.chdir(cwd)
    return cwd


@pytest.mark.parametrize(
    ("form", "path"),
    [
        (JobForm("wc", extra_settings="files=csv/*.csv send=tool"), "../saved.toml"),
        (JobForm("wc", extra_settings="files=csv/b[2].csv files=../tool dir=csv"), "../saved.toml"),
        (JobForm("wc", extra_settings="from=absolute.txt"), "../saved.toml"),
        (JobForm("wc", extra_settings="from=relative.txt"), "saved.toml"),
        (JobForm(file_path="../j.toml", extra_settings="retries=1"), "../saved.toml"),
        (JobForm(file_path="../j.toml", extra_settings="files=tool"), "../saved.toml"),
    ],
)
def test_saved_job_file_is_equivalent_from_any_directory(fake_engine, input_directory, form, path):
    submitted = get_planned_paths(form.to_spec(), fake_engine)
    (input_directory / path).write_bytes(form.to_job_file(path))
    os.chdir("/")
    assert get_planned_paths(load_job_file(str(input_directory / path)), fake_engine) == submitted


@pytest.mark.parametrize(
    "form", [JobForm("wc", extra_settings="from=relative.txt"), JobForm(file_path="j.toml")]
)
def test_save_is_rejected_where_relative_paths_would_change(input_directory, form):
    with pytest.raises(GridtuiError, match=r"are relative.*Save it in .*in \[1\]"):
        form.to_job_file("../saved.toml")


def test_saved_job_file_keeps_schedule_and_omits_business_date(tmp_path):
    path = tmp_path / "close.toml"
    schedule = {"cron": "0 2 * * *", "timezone": "UTC", "closed_days": ["sun"]}
    path.write_text(tomli_w.dumps({"kind": "task", "command": "true", "schedule": schedule}))
    text = JobForm(file_path=str(path), extra_settings="retries=1").to_job_file(str(path)).decode()
    assert tomllib.loads(text)["schedule"] == schedule
    assert "retries = 1" in text and "BUSINESS_DATE" not in text


def test_files_override_is_relative_to_current_directory(fake_engine, input_directory):
    spec = JobForm(file_path="../j.toml", extra_settings="files=tool").to_spec()
    assert get_planned_paths(spec, fake_engine)[2] == [(f"{input_directory}/tool", "tool")]


def test_location_override_replaces_job_file_location(fake_engine, tmp_path):
    (tmp_path / "j.toml").write_text('kind = "task"\ncommand = "a"\nnodes = "n1"\n')
    job = JobForm(file_path="j.toml", extra_settings="local=true").to_spec()
    assert (job.local, job.nodes) == (True, ())
