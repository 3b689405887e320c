"""Pseudo-variables such as `$name`: their values, their expansion, and path resolution."""

import functools
import re
from shlex import quote
from typing import Dict, Iterable, List, Mapping, Optional, Tuple

from .protocol import EMPTY_TRACE, AttemptResult, AttemptTrace, StartRequest, StepTemplate

_RESERVED_NAMES = frozenset(
    """sexe exe path args task user home dir pid special id np nodes spaced_nodes mpi_nodes status
    signal core job name queue node attempt temp file out rep""".split()  # noqa: SIM905
)
OVERRIDABLE_NAMES = frozenset(
    (
        "uniq_nodes",
        "spaced_uniq_nodes",
        "spaced_mpi_nodes",
        "queue_name",
        "outfile",
        "repfile",
        "gpus",
    )
)
"""The pseudo-variables that yield to a variable of the same name in a hook or its environment.

Every new name belongs here, because an existing hook may use it for a variable of its own.
"""
PSEUDO_VARIABLE_NAMES = _RESERVED_NAMES | OVERRIDABLE_NAMES

_REFERENCE = re.compile(r"(\$\{[^{}]*\}|\$[A-Za-z_][A-Za-z0-9_]*)")


def build_pseudo_variables(
    template: StepTemplate,
    start: StartRequest,
    user: str,
    home_directory: str,
    trace: Optional[AttemptTrace],
    result: Optional[AttemptResult],
    node_name: Optional[str] = None,
) -> Dict[str, str]:
    """Return the value of every pseudo-variable for an attempt.

    Values that come from a missing `trace` or `result` are empty. `node_name` is the name of the
    first node, and defaults to its host name.
    """
    trace = trace or (result.trace if result else EMPTY_TRACE)
    executable, *args = template.command + start.args or [""]
    executable_directory, slash, executable_name = executable.rpartition("/")
    default_directory = resolve_path(template.working_directory, home_directory, home_directory)
    allocations = list_processor_counts(template, start)
    exit_status = None if result is None else result.exit_status
    distinct_hosts = dict.fromkeys(host for host, _ in allocations)
    values = {
        "sexe": executable_name,
        "exe": executable,
        "path": executable_directory or slash,
        "args": quote_arguments(args),
        "task": quote_arguments([executable, *args]),
        "user": user,
        "home": home_directory,
        "dir": trace.working_directory or default_directory,
        "pid": str(trace.pid or ""),
        "special": result.end_message if result else "",
        "id": start.subjob_id,
        "np": str(sum(count for _, count in allocations)),
        "nodes": ",".join(host for host, count in allocations for _ in range(count)),
        "spaced_nodes": " ".join(host for host, _ in allocations),
        "mpi_nodes": ",".join(f"{host}:{count}" for host, count in allocations),
        "status": "" if exit_status is None else str(exit_status),
        "signal": str(result.signal_number) if result else "",
        "core": "core dumped" if result and result.has_core_dump else "",
        "job": str(template.job_id),
        "name": start.subjob_name,
        "queue": template.queue_name,
        "node": node_name or (allocations[0][0] if allocations else ""),
        "attempt": str(start.attempt_number),
        "temp": trace.temp_directory,
        "file": trace.use_file_path,
        "out": trace.output_path,
        "rep": trace.report_path,
        "uniq_nodes": ",".join(distinct_hosts),
        "spaced_uniq_nodes": " ".join(distinct_hosts),
        "spaced_mpi_nodes": " ".join(f"{host}:{count}" for host, count in allocations),
        "queue_name": template.queue_name,
        "outfile": trace.output_path,
        "repfile": trace.report_path,
        "gpus": ",".join(start.grant.gpu_ids) if start.grant else "",
    }
    for env in (template.base_env or {}, template.env):
        values.update((name, env[name]) for name in OVERRIDABLE_NAMES if name in env)
    return values


def list_processor_counts(template: StepTemplate, start: StartRequest) -> List[Tuple[str, int]]:
    """Return each host of an attempt with its ranks, or with its slots if it has no ranks."""
    slots_per_processor = template.cpu_count if template.has_ranks else 1
    return [(host, count // slots_per_processor) for host, count in start.slot_allocations]


def build_path_variables(
    template: StepTemplate, start: StartRequest, user: str, home_directory: str, node_name: str
) -> Dict[str, str]:
    """Return the pseudo-variables for paths, where no name can refer to a parent directory."""
    node_name = escape_slashes(node_name)
    values = build_pseudo_variables(template, start, user, home_directory, None, None, node_name)
    values.update(name=start.file_stem, id=escape_slashes(start.subjob_id))
    return values


def escape_slashes(name: str) -> str:
    """Percent-encode the slashes in `name`, so that it is a single path component."""
    return name.replace("/", "%2F")


def quote_arguments(arguments: Iterable[str]) -> str:
    """Join `arguments` into one string, with shell quoting where it is needed."""
    return " ".join(map(quote, arguments))


def resolve_path(path: str, base_directory: str, home_directory: str) -> str:
    """Make `path` absolute: `~` is `home_directory`, and a relative path is in `base_directory`."""
    if path.startswith("/"):
        return path
    if path in ("", "."):
        return base_directory
    if path == "~" or path.startswith("~/"):
        return home_directory + path[1:]
    return base_directory.rstrip("/") + "/" + path


def expand_template(template: str, values: Mapping[str, str], is_path: bool = False) -> str:
    """Replace each `$name` or `${name}` in `template` that `values` defines.

    If `is_path` is true, `$$` is an escaped `$`.
    """
    parts = _split_template(template, is_path)[:]
    for index in range(1, len(parts), 2):
        parts[index] = values.get(parts[index].strip("${}"), parts[index])
    return "".join(parts)


def find_path_variables(template: str) -> List[str]:
    """Return the distinct variable names that the path `template` refers to."""
    references = _split_template(template, True)[1::2]
    return list(dict.fromkeys(reference.strip("${}") for reference in references))


def find_unknown_path_variables(template: str) -> List[str]:
    """Return the variable names in the path `template` that are not pseudo-variables."""
    return [name for name in find_path_variables(template) if name not in PSEUDO_VARIABLE_NAMES]


def find_node_variables(temp_template: str) -> List[str]:
    """Return the names in `temp_template` that refer to the environment: those in upper case."""
    return [name for name in find_path_variables(temp_template) if name.isupper()]


@functools.lru_cache(maxsize=256)
def _split_template(template: str, is_path: bool) -> List[str]:
    """Split `template` into literal text, at even indices, and references, at odd indices."""
    first_section, *other_sections = template.split("$$") if is_path else [template]
    parts = _REFERENCE.split(first_section)
    for literal, *other_parts in map(_REFERENCE.split, other_sections):
        parts[-1:] = [f"{parts[-1]}${literal}", *other_parts]
    return parts
