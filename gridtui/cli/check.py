"""The `check` command, which validates files without starting the engine."""

import os
from collections import Counter
lazy import json

import click

from gridtui.client.file_validation import (
    FileKind,
    detect_file_kind,
    read_placement_settings,
    validate_file,
)
from gridtui.config.loader import read_file_with_limit
from gridtui.config.schema import ConfigFile
from gridtui.errors import ExitCode, InvalidInputError
from gridtui.formats.diagnostics import Diagnostic, Severity, format_diagnostics, has_errors
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, parse_placement
from gridtui.formats.text import escape_to_single_line, format_count
lazy from gridtui.console.preference_validation import check_preferences


@click.command("check")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one entry per file.")
@click.option(
    "--as",
    "kind",
    type=click.Choice([kind.value for kind in FileKind]),
    help="The kind of file. Default: by name (*.flow, *.toml, holidays*.txt), otherwise placement.",
)
@click.option(
    "--datainfo-delimiter",
    "delimiter",
    metavar="TEXT",
    help="The separator of a placement's data info values. Default: the job setting.",
)
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False)
)
def check_command(
    files: tuple[str, ...], as_json: bool, kind: str | None, delimiter: str | None
) -> int:
    """Validate placement, flow, job, holiday and configuration files.

    "-" is standard input. The exit code is 0 if the files are valid, warnings included, 1 if one
    has errors, and 2 if one cannot be read.

    \b
    Examples:
      gridtui check nightly.placement
      ./split.sh | gridtui check --json -
    """
    if delimiter == "":
        raise InvalidInputError("--datainfo-delimiter needs at least one character.")
    if files.count("-") > 1:
        raise InvalidInputError('Standard input can be read only once. Give "-" once.')
    exit_code = ExitCode.OK
    entries = []
    for path in files:
        try:
            data = read_file_with_limit(path, MAX_PLACEMENT_BYTES)
        except OSError as error:
            exit_code = ExitCode.USAGE
            diagnostics = [
                Diagnostic(Severity.ERROR, "unreadable", f"cannot be read: {error.strerror}")
            ]
            click.echo(format_diagnostics(path, b"", diagnostics), err=True)
        else:
            file_kind = FileKind(kind) if kind else detect_file_kind(path, data)
            diagnostics = _validate_input(path, data, file_kind, delimiter)
            if has_errors(diagnostics):
                exit_code = max(exit_code, ExitCode.FAILED)
            if not as_json:
                _print_diagnostics(path, data, diagnostics)
        if as_json:
            entries.append(_serialize_result(path, diagnostics))
    if as_json:
        click.echo(json.dumps(entries))
    return exit_code


def _validate_input(
    path: str, data: bytes, kind: FileKind, delimiter: str | None
) -> list[Diagnostic]:
    if kind is FileKind.PLACEMENT and delimiter:
        _, configured_nodes = read_placement_settings()
        return parse_placement(data, os.fsencode(delimiter), configured_nodes).diagnostics
    if kind is not FileKind.PLACEMENT and len(data) > MAX_PLACEMENT_BYTES:
        message = f"the file is over the limit of {MAX_PLACEMENT_BYTES:,} bytes"
        return [Diagnostic(Severity.ERROR, "too-many-bytes", message)]
    diagnostics = validate_file(kind, data, path)
    # Importing Textual is slow, and only a file with a [console] table needs it.
    if kind is FileKind.CONFIG and (file := ConfigFile(path, data)).console:
        diagnostics += check_preferences(file)
    return diagnostics


def _print_diagnostics(path: str, data: bytes, diagnostics: list[Diagnostic]) -> None:
    if diagnostics:
        click.echo(format_diagnostics(path, data, diagnostics))
    counts = Counter(diagnostic.severity for diagnostic in diagnostics)
    summary = [format_count(count, severity) for severity, count in sorted(counts.items())]
    if not counts[Severity.ERROR]:
        summary.insert(0, "valid")
    click.echo(f"{escape_to_single_line(path)}: {', '.join(summary)}")


def _serialize_result(path: str, diagnostics: list[Diagnostic]) -> dict[str, object]:
    """Return the object that `--json` prints for one file. Its keys are public."""
    records = [
        {
            "severity": diagnostic.severity,
            "code": diagnostic.code,
            "line": diagnostic.line,
            "column": diagnostic.column,
            "message": diagnostic.message,
        }
        for diagnostic in diagnostics
    ]
    return {"file": path, "valid": not has_errors(diagnostics), "diagnostics": records}
