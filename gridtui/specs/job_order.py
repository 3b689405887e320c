"""The spec of a flow's order that runs a job file."""

import os.path

from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.errors import InvalidInputError
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.input_paths import resolve_file_path
from gridtui.specs.planning_context import PlanningContext
from gridtui.specs.start_options import START_CONDITION_FIELDS

_MAX_NESTING_DEPTH = 8


class JobFileOrderSpec(JobSpec, frozen=True, kw_only=True):
    """An order that runs the job in `file`. Its other keys override the file's, as options do."""

    file: str = ""

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.file:
            yield ("file",), 'it needs a "file", which names a job file'

    @property
    def has_placement(self) -> bool:
        return True

    def load_job(self, order_id: str, context: PlanningContext) -> tuple[JobSpec, PlanningContext]:
        """Return the job in the file, and the context from which it derives its own.

        Raises:
            InvalidInputError: The file is unreadable or invalid, or includes itself.
        """
        path = context.normalize_path(resolve_file_path(self.file, context.working_directory))
        if path in context.enclosing_paths:
            raise InvalidInputError(f"{path} includes itself.")
        if len(context.enclosing_paths) >= _MAX_NESTING_DEPTH:
            raise InvalidInputError(f"{path} is nested over {_MAX_NESTING_DEPTH} job files deep.")
        job: JobSpec = context.load_job_file(path, context.read_file)
        job = job.resolve_paths(os.path.dirname(path))
        ignored_keys = [name for name in START_CONDITION_FIELDS if getattr(job, name)]
        ignored_keys += (name for name in job.settings if SETTING_DEFINITIONS[name].is_job_level)
        for key in ignored_keys:
            cause = f"{key} in {self.file} has no effect: set it for the flow"
            context.report_warning(f"warning: order {order_id}: {cause}.")
        overrides = self.get_given_fields()
        del overrides["file"]
        if self.dir:
            overrides["dir"] = resolve_file_path(self.dir, context.working_directory)
        context = context._replace(enclosing_paths=(*context.enclosing_paths, path))
        return job.apply_overrides(**overrides), context
