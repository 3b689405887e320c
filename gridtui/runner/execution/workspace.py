"""The files and directories of one attempt. Each is newly created, and only those are removed."""

import contextlib
import os
import stat
from typing import Any, Callable, Dict, List, Optional, Tuple

from ..journal_records import StartRecord
from ..process.spawn import format_shortage, is_shortage_error
from ..shared import filesystem, variables
from ..shared.filesystem import encode_path, format_error_cause
from ..shared.protocol import StartRequest, StepTemplate, StreamSpec
from .outputs import get_output_values_path
from .template import PreparedTemplate

_PRIVATE_DIRECTORY_MODE = stat.S_IFDIR | 0o700
# The attributes of a `Workspace` that a resumed attempt needs, besides those in its trace.
_STATE_ATTRIBUTES = (
    "stdin_path",
    "stdout_path",
    "error_path",
    "error_inode",
    "stdout_size_path",
    "stdin_directory",
    "stream_spec",
)


class LaunchError(Exception):
    """The attempt cannot run on this node. The message states the cause and the next step."""


class ShortageError(LaunchError):
    """Processes, descriptors or memory have run out, so the attempt waits instead of failing."""


class DiskFullError(Exception):
    """The attempt is returned to the engine instead of failing, because it can run later.

    Either a disk or a quota is full, or with `is_node_fault`, a directory of the node is unusable.
    """

    def __init__(self, problem: str, cause: Exception, is_node_fault: bool) -> None:
        hint = "Free some space there" if filesystem.is_disk_full_error(cause) else "Fix that"
        super().__init__(f"{problem}: {format_error_cause(cause)}. {hint}.")
        self.is_node_fault = is_node_fault


class TempDirectoryPool:
    """Empty temporary directories of ended attempts, for reuse in the same loop iteration.

    Renaming a directory is much cheaper than removing one and creating another, which may block on
    the disk.
    """

    def __init__(self) -> None:
        self._directories: List[bytes] = []

    def try_recycle_directory(self, path: str) -> bool:
        """Add `path` to the pool if it is still empty and private, and return whether it was."""
        directory = encode_path(path)
        try:
            if os.lstat(directory).st_mode != _PRIVATE_DIRECTORY_MODE or os.listdir(directory):
                return False
        except OSError:
            return False
        self._directories.append(directory)
        return True

    def create_directory(self, path: bytes) -> None:
        """Create a private directory, from the pool if possible. Raise OSError as `mkdir` does."""
        if self._directories and not os.access(path, os.F_OK):
            try:
                os.rename(self._directories[-1], path)
            except OSError:
                pass  # `mkdir` succeeds on another file system, or else reports the cause
            else:
                self._directories.pop()
                return
        os.mkdir(path, 0o700)

    def remove_directories(self) -> None:
        """Remove all pooled directories from the disk."""
        while self._directories:
            with contextlib.suppress(OSError):
                os.rmdir(self._directories.pop())


class StreamFiles:
    """The paths of an attempt's standard streams. An absent one is empty or None."""

    def __init__(self) -> None:
        self.output_path = ""
        self.stdin_path: Optional[str] = None
        # The rest are set only for a `StreamSpec`.
        self.stream_spec: Optional[StreamSpec] = None
        self.error_path = ""  # if set, it replaces the output file for all but standard output
        self.error_inode = 0
        self.stdout_size_path = ""
        self.stdin_directory = ""

    def restore_paths(self, record: StartRecord) -> None:
        """Use the files that a previous worker created."""
        self.output_path = record.trace.output_path
        vars(self).update(record.workspace_state or {})


class Workspace(StreamFiles):
    """Creates and tracks an attempt's temporary directory, output, report and private files."""

    def __init__(
        self,
        prepared_template: PreparedTemplate,
        start: StartRequest,
        pool: Optional[TempDirectoryPool] = None,
    ) -> None:
        super().__init__()
        self.stream_spec = prepared_template.streams
        self._prepared_template = prepared_template
        self._template = prepared_template.template
        self._node = prepared_template.node
        self._start_request = start
        self._pool = pool
        # These are part of `AttemptTrace`, where an absent path is empty.
        self.temp_directory = ""
        self.use_file_path = ""
        self.report_path = ""
        self.output_identity: Optional[Tuple[int, int]] = None
        self.stdout_path: Optional[str] = None
        self.output_values_path = get_output_values_path(self._node, start.attempt_id)
        self.created_paths: List[str] = []  # removed at the end; the temporary directory is first

    def get_state(self) -> Dict[str, Any]:
        """Return the value for `StartRecord.workspace_state`."""
        if not (self.stream_spec or self.stdin_path or self.stdout_path):
            return {}
        return {name: getattr(self, name) for name in _STATE_ATTRIBUTES if getattr(self, name)}

    def restore_paths(self, record: StartRecord) -> None:
        """Use the files that a previous worker created, instead of `create_files`."""
        self.temp_directory = record.trace.temp_directory
        self.use_file_path = record.trace.use_file_path
        self.output_identity = record.trace.output_identity
        self.report_path = record.trace.report_path
        self.created_paths = record.created_paths
        super().restore_paths(record)

    def enter_working_directory(self) -> None:
        """Set the runner's directory and umask to the attempt's, for the next child to inherit."""
        directory = self._prepared_template.working_directory
        os.umask(self._template.umask)
        try:
            os.chdir(encode_path(directory))
        except (OSError, ValueError) as error:
            raise LaunchError(
                f"The working directory {directory} cannot be used on {self._node.name}: "
                f"{format_error_cause(error)}. Create it there, choose another with --dir, or "
                "transfer the files with --send."
            ) from None

    def create_files(self, temp_name: str, build_variables: Callable[[], Dict[str, str]]) -> None:
        """Create all of the attempt's files, or raise LaunchError or DiskFullError.

        `temp_name` names the temporary directory if the `temp` setting is empty. `build_variables`
        returns the pseudo-variables for the content of the `use_file` file.
        """
        start = self._start_request
        unknown_names = self._prepared_template.unknown_variables
        if unknown_names:
            raise LaunchError(f"${unknown_names[0]} is not a pseudo-variable. Correct the path.")
        self.enter_working_directory()
        values = self._prepared_template.build_path_variables(start)
        self._create_temp_and_output_paths(temp_name, values)
        if self.output_path:
            self.output_identity = filesystem.read_file_identity(self.output_path)
        if self._prepared_template.streams:
            self._create_stream_files(self._prepared_template.streams, values)
        path = self._expand_path(self._template.hooks.get("use_file", ""), values)
        if path:
            self.use_file_path = self._create_unique_path("use_file", path)
            self.created_paths.append(self.use_file_path)
            content = _render_use_file(self._template, start, build_variables())
            self._write_file(self.use_file_path, content)
        if start.stdin is not None:
            self.stdin_path = self._create_private_file("stdin", start.stdin)
        if self._template.collects_outputs:
            self.created_paths.append(self.output_values_path)
            self._write_file(self.output_values_path, "")
        if start.capture:
            self.stdout_path = self._resolve_path(start.capture.path)
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(encode_path(self.stdout_path)), 0o700)
            self._write_file(self.stdout_path, "")
        elif self._template.returns_stdout:
            self.stdout_path = self._create_private_file("stdout", "")

    def _create_temp_and_output_paths(self, temp_name: str, values: Dict[str, str]) -> None:
        """Create `temp`, `out` and `rep` in order, adding each path to `values` for the next."""
        self._create_temp_directory(temp_name, values)
        path = self._expand_path(self._template.output_path_template, values)
        if path:
            self.output_path = self._create_file("out", path, values)
        path = self._expand_path(self._template.report_path_template, values)
        if path:
            self.report_path = self._create_file("rep", path, values)

    def _create_stream_files(self, spec: StreamSpec, values: Dict[str, str]) -> None:
        """Create the file for standard error, and choose the spool directory for the input."""
        if spec.has_stdin_file or spec.has_stdin_pipe:
            self.stdin_directory = self._get_private_path("spool")
            self.created_paths.append(self.stdin_directory)
        if not spec.error_path_template or (spec.appends_stderr and not self.output_path):
            return
        path = self._expand_path(spec.error_path_template, values)
        self.error_path = self._create_error_file(path) if path else os.devnull
        identity = filesystem.read_file_identity(self.error_path)
        self.error_inode = identity[0] if identity else 0
        if spec.appends_stderr:
            directory, name = os.path.split(self.error_path)
            self.stdout_size_path = self._create_unique_path("out", f"{directory}/.{name}")
            self.created_paths.append(self.stdout_size_path)

    def _create_error_file(self, requested_path: str) -> str:
        return self._create_unique_path("err", requested_path)

    def _create_temp_directory(self, temp_name: str, values: Dict[str, str]) -> None:
        path = self._expand_temp_path(temp_name, values)
        pool = self._pool or TempDirectoryPool()
        self.temp_directory = self._create_unique_path("temp", path, pool.create_directory)
        values["temp"] = self.temp_directory
        self.created_paths.append(self.temp_directory)

    def _expand_temp_path(self, temp_name: str, values: Dict[str, str]) -> str:
        path_template = self._template.temp_path_template
        if path_template in ("", os.devnull):
            return f"{self._prepared_template.get_temp_parent()}/{temp_name}"
        node_values = self._prepared_template.get_node_variables()
        for name, value in node_values.items():
            if not value:
                problem = f"${name} is not set on {self._node.name}"
                raise LaunchError(f"{problem}. Choose another `temp`.")
        path = self._expand_path(path_template, {**values, **node_values}) or ""
        # Like TMPDIR, a path such as /scratch/$SLURM_JOB_ID is shared, and often exists already.
        names = variables.find_path_variables(path_template)
        is_parent = not path or (names and names == list(node_values))
        return f"{path}/{temp_name}" if is_parent else path

    def _create_file(self, setting: str, requested_path: str, values: Dict[str, str]) -> str:
        values[setting] = self._create_unique_path(setting, requested_path)
        return values[setting]

    def open_output_file(self) -> int:
        """Return a descriptor that appends to the error file, the output file or /dev/null."""
        path = self.error_path or self.output_path or os.devnull
        try:
            return filesystem.open_for_append(path)
        except (OSError, ValueError) as error:
            if is_shortage_error(error):
                raise ShortageError(format_shortage(self._node.name, error)) from None
            raise LaunchError(
                f"{path} cannot be opened on {self._node.name}: "
                f"{format_error_cause(error)}. Choose another `out`."
            ) from None

    def get_command_stdout_path(self) -> Optional[str]:
        """Return the file for the command's standard output, or None for that of its errors."""
        if self.error_path and not self.stdout_path:
            return self.output_path or os.devnull
        return self.stdout_path

    def list_deleted_outputs(self) -> List[str]:
        """Return the paths of the output and error files that no longer exist."""
        paths = (self.output_path, self.error_path)
        return [path for path in paths if path and not os.access(encode_path(path), os.F_OK)]

    def remove_empty_output(self) -> None:
        """Remove the output file if it is empty, unless `keep_empty_output` is set."""
        can_remove = self.output_path and not self._template.keep_empty_output
        prefix = self._template.ignored_line_prefix
        if can_remove and filesystem.remove_file_if_empty(self.output_path, prefix):
            self.output_path = ""

    def collect_cleanup_paths(self) -> List[str]:
        """Return the paths to remove, after recycling the temporary directory if possible."""
        directory = self.temp_directory
        if self._pool and directory and self._pool.try_recycle_directory(directory):
            return self.created_paths[1:]
        return self.created_paths

    def remove_created_paths(self) -> None:
        """Undo `create_files`, including the output and report files, before anything has run."""
        error_path = "" if self.error_path == os.devnull else self.error_path
        paths = [self.output_path, error_path, self.report_path, *self.created_paths]
        filesystem.remove_small_paths(paths)
        self.error_path = self.stdout_size_path = ""
        self.temp_directory = self.use_file_path = self.output_path = self.report_path = ""
        self.created_paths = []

    def _expand_path(self, path_template: str, values: Dict[str, str]) -> Optional[str]:
        """Return the absolute path for `path_template`, or None if it requests no file."""
        if path_template in ("", os.devnull):
            return None
        path = variables.expand_template(path_template, values, is_path=True)
        if path.startswith("~") and not path_template.startswith("~"):
            path = "./" + path
        return self._resolve_path(path).rstrip("/")

    def _resolve_path(self, path: str) -> str:
        directory = self._prepared_template.working_directory
        return variables.resolve_path(path, directory, self._node.home_directory)

    def _create_unique_path(
        self,
        setting: str,
        requested_path: str,
        create: Callable[[bytes], None] = filesystem.create_empty_file,
    ) -> str:
        """Create and return the first of `requested_path`, `requested_path`.1, ... that is free."""
        # Output and report files accumulate, so the search starts from the last suffix used.
        collisions = self._prepared_template.last_path_collisions
        last_path, last_suffix = collisions.get(setting, (None, 0))
        suffix = last_suffix if last_path == requested_path else 0
        try:
            while True:
                path = f"{requested_path}.{suffix}" if suffix else requested_path
                if _try_create_path(encode_path(path), create):
                    break
                suffix += 1
        except (OSError, ValueError) as error:
            raise self._build_error(requested_path, error, f"choose another `{setting}`") from None
        if suffix and setting in ("out", "err", "rep"):
            collisions[setting] = (requested_path, suffix)
        return path

    def _get_private_path(self, extension: str) -> str:
        return f"{self._node.runner_directory}/{self._start_request.attempt_id}.{extension}"

    def _create_private_file(self, extension: str, content: str) -> str:
        path = self._get_private_path(extension)
        self.created_paths.append(path)
        self._write_file(path, content)
        return path

    def _write_file(self, path: str, content: str) -> None:
        try:
            filesystem.overwrite_file(path, content, 0o600)
        except (OSError, ValueError) as error:
            raise self._build_error(path, error, "see `gridtui nodes check`") from None

    def _build_error(self, path: str, cause: Exception, hint: str) -> Exception:
        problem = f"{path} cannot be created on {self._node.name}"
        if is_shortage_error(cause):
            return ShortageError(format_shortage(self._node.name, cause))
        directory = os.path.dirname(path)
        # A job's own TMPDIR, like its `temp`, is no reason to drain the node.
        is_temp = not (self._template.temp_path_template or self.temp_directory)
        is_default_temp = is_temp and directory == self._node.temp_directory
        is_node_fault = is_default_temp or directory == self._node.runner_directory
        if is_node_fault or filesystem.is_disk_full_error(cause):
            return DiskFullError(problem, cause, is_node_fault)
        return LaunchError(f"{problem}: {format_error_cause(cause)}. Fix that, or {hint}.")


def _try_create_path(path: bytes, create: Callable[[bytes], None], is_retry: bool = False) -> bool:
    """Call `create(path)`, creating missing parent directories. Return False if `path` exists."""
    try:
        create(path)
    except FileExistsError:
        return False
    except FileNotFoundError:
        if is_retry:
            raise
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return _try_create_path(path, create, is_retry=True)
    return True


def _render_use_file(template: StepTemplate, start: StartRequest, values: Dict[str, str]) -> str:
    """Return `file_head`, a `node_line` per node or a `file_line` per CPU, and `file_tail`."""
    settings = template.hooks
    lines = [variables.expand_template(settings.get("file_head", ""), values)]
    line_values = dict(values)
    line_template = settings.get("node_line") or settings.get("file_line", "")
    for host, processor_count in variables.list_processor_counts(template, start):
        for _ in range(1 if "node_line" in settings else processor_count):
            line_values.update(node=host, n=str(processor_count), count=str(len(lines)))
            lines.append(variables.expand_template(line_template, line_values))
    lines.append(variables.expand_template(settings.get("file_tail", ""), values))
    return "".join(line if line.endswith("\n") else line + "\n" for line in lines if line)
