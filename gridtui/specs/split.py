"""The spec of a `split` job: a subjob for each part of a file, which is its standard input."""

import os.path
from typing import Annotated

from msgspec import Meta, field, structs

from gridtui.config.settings import LOCAL_NAME, STDIN_LITERAL
from gridtui.core.plan import JobKind, JobPlan, SplitPlan, StepPlan, StepRole, SubjobSpec
from gridtui.errors import InvalidInputError
from gridtui.formats import nodesets
from gridtui.formats.diagnostics import Severity
from gridtui.formats.placement import MAX_PLACEMENT_LINES, parse_placement
from gridtui.runner.shared.sizes import parse_memory_size
from gridtui.specs.base import JobSpec, SlotCount, ValidationErrors
from gridtui.specs.grid import END_STEP_NAME
from gridtui.specs.input_paths import resolve_file_path
from gridtui.specs.planning_context import CommandLine, PlanningContext

# Each script writes to the path in $0. The rename keeps an incomplete file from having that name.
_STORE_PART_SCRIPT = 'mkdir -p "${0%/*}" && cat > "$0.$GRIDTUI_NODE" && mv "$0.$GRIDTUI_NODE" "$0"'
_WRITE_PLACEMENT_SCRIPT = 'printf "%s\\n" "$@" > "$0.$$" && mv "$0.$$" "$0"'
_SCAN_BYTES = 4096


class SplitSpec(JobSpec, frozen=True, kw_only=True):
    """A job that cuts a file at line ends, and runs a command on each part or stores it."""

    kind = JobKind.SPLIT
    command: CommandLine = ()
    input_path: str = field(default="", name="file")
    parts: SlotCount | None = None
    block: str | None = None
    header: Annotated[int, Meta(ge=0)] = 0
    placement: str | None = None
    """The placement to write. With it, the parts are stored on the nodes and no command runs."""
    copies: SlotCount = 1

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.input_path:
            yield ("file",), "the job needs a file to split"
        if bool(self.command) == bool(self.placement):
            yield ("command",), "the job needs either a command or a placement to write"
        if (self.parts is None) == (self.block is None):
            yield ("parts",), "the job needs either parts, such as 16, or block, such as 64M"
        if self.copies > 1 and not self.placement:
            yield ("copies",), "copies needs a placement to write"
        if "stdin" in self.settings:
            yield ("stdin",), "stdin cannot be set, because each subjob reads its part"
        try:
            if self.block is not None:
                parse_memory_size(self.block)
        except ValueError as error:
            yield ("block",), f"block {error}"

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        plan = super().build_plan(parent_context)
        if self.name or not self.placement:
            return plan
        return structs.replace(plan, name=os.path.basename(self.placement))

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        path = context.resolve_input_path(self.input_path)
        split = self._build_split_plan(context, path)
        context = context._replace(overrides=context.overrides | {"stdin": path})
        if self.placement:
            placement_path = resolve_file_path(self.placement, context.base_directory)
            if placement_path == path:
                raise InvalidInputError(f"The placement would overwrite the input {path}.")
            _check_placement_path(context, placement_path)
            return _build_distribution_steps(context, split, placement_path)
        return [context.build_work_step("main", self.command).replace_split(split)]

    def _build_split_plan(self, context: PlanningContext, path: str) -> SplitPlan:
        """Count the parts, unless that has to wait until the submit has stored piped input."""
        split = SplitPlan(header_line_count=self.header, copy_count=self.copies)
        if self.parts:
            return structs.replace(split, part_count=self.parts)
        if context.dependency_names:
            raise InvalidInputError(
                "An earlier order may change the file's size, so give parts instead of block."
            )
        split = structs.replace(split, block_bytes=parse_memory_size(self.block))
        if path != STDIN_LITERAL:
            context.check_input_path(path)
            if (size_bytes := context.get_file_size(path)) is not None:
                return split.count_parts(size_bytes)
        if self.placement:
            raise InvalidInputError("To write a placement for piped input, give parts, not block.")
        return split


def _check_placement_path(context: PlanningContext, path: str) -> None:
    """Reject `path` if its directory is missing, or if it has anything but a placement."""
    if not context.dependency_names:
        context.check_input_path(os.path.dirname(path))
    if context.get_file_size(path) and b"FORMATID" not in context.read_file(path, _SCAN_BYTES):
        raise InvalidInputError(
            f"The placement would overwrite {path}, which is not a placement. Give another name, "
            "as in: --placement sales.placement sales.csv"
        )


def _build_distribution_steps(
    context: PlanningContext, split: SplitPlan, placement_path: str
) -> list[StepPlan]:
    """Build a step that stores each copy of each part, and a program that writes the placement."""
    if split.part_count >= MAX_PLACEMENT_LINES:
        raise InvalidInputError(
            f"A placement holds {MAX_PLACEMENT_LINES - 1:,} parts, and not {split.part_count:,}."
        )
    node_names = _list_storage_nodes(context, split.copy_count)
    directory = f"{context.working_directory}/{os.path.basename(placement_path)}.parts"
    lines = ["FORMATID=0101"]
    subjob_specs: list[SubjobSpec] = []
    for index in range(split.part_count):
        data_id = f"PART{index:04}"
        path = f"{directory}/{data_id}"
        copy_nodes = [
            node_names[(index + copy) % len(node_names)] for copy in range(split.copy_count)
        ]
        lines.append(f"{data_id},{','.join(copy_nodes)};{path}")
        subjob_specs += (
            SubjobSpec(f"{data_id}@{name}", (name,), args=(path,)) for name in copy_nodes
        )
    for diagnostic in parse_placement(os.fsencode("\n".join(lines))).diagnostics:
        if diagnostic.severity is Severity.ERROR:
            raise InvalidInputError(f"The placement would not be valid: {diagnostic.message}.")
    store_command = ("/bin/sh", "-c", _STORE_PART_SCRIPT)
    step = context.build_work_step("main", store_command, subjob_specs=tuple(subjob_specs))
    end_context = context._replace(
        working_directory=context.base_directory, dependency_names=(step.name,)
    )
    write_command = ("/bin/sh", "-c", _WRITE_PLACEMENT_SCRIPT, placement_path, *lines)
    return [
        structs.replace(step, split=structs.replace(split, block_bytes=None)),
        end_context.build_program_step(StepRole.END, END_STEP_NAME, write_command),
    ]


def _list_storage_nodes(context: PlanningContext, copy_count: int) -> tuple[str, ...]:
    if context.batch_queue:
        raise InvalidInputError("A placement needs named nodes, and not a batch queue. Give nodes.")
    names = (LOCAL_NAME,) if context.is_local else tuple(context.effective_queue.nodes)
    if copy_count > len(names):
        raise InvalidInputError(
            f"{copy_count} copies need as many nodes, and the job has only "
            f"{nodesets.fold_node_names(names)}."
        )
    return names
