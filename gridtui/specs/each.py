"""The spec of an `each` job, and the substitution of each file's path into its command."""

import os.path
import shlex
from collections import Counter
from typing import Self

from msgspec import field, structs

from gridtui.core.plan import JobKind, StepPlan, SubjobSpec
from gridtui.errors import InvalidInputError
from gridtui.formats.shell_syntax import find_script_index
from gridtui.formats.text import UTF8_BOM, UTF16_BOMS, format_count
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.file_placeholders import (
    PATH_PLACEHOLDER,
    PLACEHOLDER_PATTERN,
    build_command_template,
)
from gridtui.specs.input_paths import (
    anchor_path,
    expand_home_directory,
    resolve_file_path,
    split_anchored_path,
)
from gridtui.specs.placeholders import check_path_settings
from gridtui.specs.planning_context import CommandLine, PlanningContext

MAX_FILES = 100_000
MAX_FILE_LIST_BYTES = 32 * 2**20
_MAX_LIST_LINES = 3 * MAX_FILES
"""Blank lines count too, and a list that was converted twice has one after each path."""


class EachSpec(JobSpec, frozen=True, kw_only=True):
    """A job that runs one command once for each file of a list, in a subjob of its own."""

    kind = JobKind.EACH
    command: CommandLine = ()
    files: tuple[str, ...] | str = ()
    """Paths. An entry that is not the name of an existing file is a glob."""
    file_list_path: str | None = field(default=None, name="from")

    def resolve_paths(self, base_directory: str) -> Self:
        path = self.file_list_path and resolve_file_path(self.file_list_path, base_directory)
        return structs.replace(super().resolve_paths(base_directory), file_list_path=path)

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.command:
            yield ("command",), "the job needs a command to run on each file"
        if bool(self.files) == bool(self.file_list_path):
            yield ("files",), 'the job needs either files or a list to read them "from"'

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        command = self.command
        if isinstance(command, str):
            command = _prepare_script(command, context.settings.shell)
        step = context.build_work_step("main", command, is_per_file=True)
        check_path_settings(step.settings, PLACEHOLDER_PATTERN)
        if any("{%}" in word for word in step.command):
            context.report_warning("warning: {%} is not replaced. The slot is in $GRIDTUI_SLOT.")
        paths = self._collect_paths(context)
        sent_sources = {
            name: source for source, name in map(split_anchored_path, step.settings.send)
        }
        base_name_counts = Counter(map(_get_base_name, paths))
        subjobs = []
        for path, position in paths.items():
            source, name = split_anchored_path(anchor_path(path, context.base_directory))
            try:
                context.check_input_path(source)
            except InvalidInputError as error:
                if not self.file_list_path:
                    raise
                message = f"{self.file_list_path}:{position}: {error}{_describe_bad_entry(path)}"
                raise InvalidInputError(message) from None
            # A file from another directory must not overwrite a file that is sent.
            is_outside_sent_directory = (
                "" in sent_sources and source != f"{sent_sources['']}/{name}"
            )
            if not name or is_outside_sent_directory or sent_sources.get(name, source) != source:
                name = f"input/{name}".rstrip("/")
            base_name = _get_base_name(path)
            subjob_name = base_name if base_name_counts[base_name] == 1 else path
            argument = path if context.working_directory == context.base_directory else source
            subjobs.append(SubjobSpec(subjob_name, args=(argument,), input_file=(source, name)))
        template = build_command_template(step.command)
        return [structs.replace(step, subjob_specs=tuple(subjobs), command=template)]

    def _collect_paths(self, context: PlanningContext) -> dict[str, int]:
        """Return the distinct paths of the list or the globs, each with its position from 1."""
        directory = context.base_directory
        if self.file_list_path:
            paths = _read_file_list(context, self.file_list_path)
        else:
            patterns = [self.files] if isinstance(self.files, str) else self.files
            _check_file_count(len(patterns))
            paths = []
            for glob in patterns:
                paths += enumerate(context.expand_glob(glob, directory), len(paths) + 1)
                _check_file_count(len(paths))
        unique_paths: dict[str, tuple[str, int]] = {}
        for position, entry in paths:
            path = expand_home_directory(entry)
            if not path:
                raise InvalidInputError("A file's name is empty. Is a variable unset?")
            absolute_path = os.path.join(directory, path)
            # After a symlink, ".." cannot be resolved textually.
            if ".." not in path.split("/"):
                absolute_path = os.path.normpath(absolute_path)
            unique_paths.setdefault(absolute_path, (path, position))
        if duplicate_count := len(paths) - len(unique_paths):
            duplicates = format_count(duplicate_count, "duplicate path")
            context.report_warning(f"The list has {duplicates}. Each runs once.")
        return dict(unique_paths.values())


def _prepare_script(script: str, shell: str) -> str:
    """Append `{}` to a script without a placeholder. Another interpreter gets it as an argument."""
    placeholder = PLACEHOLDER_PATTERN.search(script)
    if find_script_index([*shlex.split(shell), script]):
        return script if placeholder else f"{script.rstrip()} {PATH_PLACEHOLDER}"
    if placeholder:
        raise InvalidInputError(
            f"{placeholder[0]} cannot be quoted for {shell}. "
            "Read the path from the last argument, or from GRIDTUI_FILE."
        )
    return script


def _check_file_count(count: int) -> None:
    if count > MAX_FILES:
        message = f"There are more than {MAX_FILES:,} files. Split them into several jobs."
        raise InvalidInputError(message)


def _read_file_list(context: PlanningContext, name: str) -> list[tuple[int, str]]:
    """Return the line number and path of each entry in `name`. Newlines or NULs separate them."""
    data = context.read_file(context.resolve_input_path(name), MAX_FILE_LIST_BYTES)
    if len(data) > MAX_FILE_LIST_BYTES:
        limit = f"{MAX_FILE_LIST_BYTES // 2**20} MiB"
        raise InvalidInputError(f"The list {name} is over {limit}. Split it into several jobs.")
    if data.startswith(UTF16_BOMS):
        raise InvalidInputError(f"The list {name} is in UTF-16. Save it as UTF-8.")
    separator = b"\0" if b"\0" in data else b"\n"
    if separator == b"\n":
        data = data.removeprefix(UTF8_BOM).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = data.split(separator, _MAX_LIST_LINES)
    if len(lines) > _MAX_LIST_LINES:
        _check_file_count(len(lines))
    paths = [(number, os.fsdecode(line)) for number, line in enumerate(lines, 1) if line.strip()]
    _check_file_count(len(paths))
    if separator == b"\n":
        paths = [(number, _strip_padding(context, path)) for number, path in paths]
    if not paths:
        raise InvalidInputError(f"The list {name} names no files. Write one path on each line.")
    return paths


def _strip_padding(context: PlanningContext, line: str) -> str:
    """Remove the spaces around `line`, unless they are part of an existing file's name."""
    if line != line.strip():
        try:
            context.check_input_path(resolve_file_path(line, context.base_directory))
        except InvalidInputError:
            return line.strip()
    return line


def _describe_bad_entry(path: str) -> str:
    """Return a sentence on the likely cause of a list entry that names no file, or ""."""
    if path[0] in "\"'":
        return " A list takes no quotes: remove them."
    if path.startswith("#"):
        return " A list has no comments: remove this line."
    return " Use / between directories." if "\\" in path else ""


def _get_base_name(path: str) -> str:
    return os.path.basename(path.rstrip("/")) or path
