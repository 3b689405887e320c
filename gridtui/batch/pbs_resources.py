"""Builds the one resource request of a PBS job, from its own needs and its queue's directives."""

import re
from collections.abc import Mapping

from gridtui.batch.dialect import SubmissionSpec
from gridtui.batch.directives import Directive, build_directives, find_value, merge_directives

_CHUNK_RESOURCE_PREFIX_PATTERN = re.compile(
    "-l (ncpus|mpiprocs|ompthreads|v?mem|hbmem|ngpus|nmics|naccelerators|accelerator.*"
    "|arch|aoe|host|vnode)="
)
"""Matches the built-in resources that PBS Pro rejects outside `select`, once a job has one."""


def merge_select_request(
    submission: SubmissionSpec, directives: list[Directive]
) -> list[Directive]:
    """Return `directives` for PBS Pro, with all chunk resources moved into one `select`.

    Ranks that can span hosts get a chunk each. Otherwise the job's values apply to the first chunk.
    """
    chunk_count, chunk, other_chunks = _parse_select(directives)
    kept = []
    for directive in directives:
        if match := _CHUNK_RESOURCE_PREFIX_PATTERN.fullmatch(directive.prefix):
            chunk.setdefault(match[1], directive.value)
        elif directive.prefix not in ("-l select=", "-l nodes="):
            kept.append(directive)
    part_count = submission.rank_count if submission.can_span_hosts else 1
    has_tasks = submission.task_count > 1
    if has_tasks:
        chunk_count, other_chunks = str(part_count), []
    resources = {
        "ncpus": submission.cpus_per_task and submission.cpu_count // part_count,
        "mpiprocs": has_tasks and submission.rank_count // part_count,
        "ompthreads": has_tasks and submission.cpus_per_task,
        "mem": submission.divide_memory(part_count, "mb"),
        "ngpus": submission.gpu_count,
        "host": submission.host,
    }
    chunk = {"ncpus": "1"} | chunk | _format_values(resources)
    first_chunk = ":".join([chunk_count, *(f"{name}={value}" for name, value in chunk.items())])
    return [*kept, Directive("-l select=", "+".join([first_chunk, *other_chunks]))]


def merge_nodes_request(submission: SubmissionSpec, directives: list[Directive]) -> list[Directive]:
    """Return `directives` for Torque, with one request for processors and one for memory."""
    nodes = find_value(directives, "-l nodes=")
    hosts, counts, properties = _parse_nodes(nodes or "1")
    cpus_per_task = submission.cpus_per_task
    options = {"-l mem=": submission.divide_memory(1, "mb")}
    if submission.can_span_hosts and cpus_per_task == 1 and not nodes:
        # With nodes=N:ppn=1, some schedulers require N different hosts.
        options["-l procs="] = str(submission.rank_count)
    elif cpus_per_task or submission.gpu_count or submission.host:
        part_count = submission.rank_count if submission.can_span_hosts else 1
        own_counts = {
            "ppn": cpus_per_task and submission.cpu_count // part_count,
            "gpus": submission.gpu_count,
        }
        counts = {"ppn": "1"} | counts | _format_values(own_counts)
        if submission.task_count > 1 and hosts.isdigit():
            hosts = str(part_count)
        fields = [submission.host or hosts, *(f"{name}={value}" for name, value in counts.items())]
        options["-l nodes="] = ":".join([*fields, *properties])
    defaults = [Directive("-l nodes=", "1:ppn=1")]
    equivalent_prefixes = {"-l procs=": "-l nodes=", "-l ncpus=": "-l nodes="}
    return merge_directives(defaults, directives, build_directives(options), equivalent_prefixes)


def _format_values(resources: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in resources.items() if value}


def _parse_select(directives: list[Directive]) -> tuple[str, dict[str, str], list[str]]:
    """Return the count and resources of the first chunk in `directives`, and the other chunks."""
    if nodes := find_value(directives, "-l nodes="):
        hosts, counts, properties = _parse_nodes(nodes)
        names = {"ppn": "ncpus", "gpus": "ngpus"}
        chunk = {names.get(name, name): value for name, value in counts.items()}
        chunk |= dict.fromkeys(properties, "True")
        return (hosts, chunk, []) if hosts.isdigit() else ("1", chunk | {"host": hosts}, [])
    first_chunk, *other_chunks = (find_value(directives, "-l select=") or "1").split("+")
    fields = first_chunk.split(":")
    count = fields.pop(0) if fields[0].isdigit() else "1"
    return count, dict(field.partition("=")[::2] for field in fields), other_chunks


def _parse_nodes(text: str) -> tuple[str, dict[str, str], list[str]]:
    """Split the first part of a `nodes` value into its count or host, its counts and properties."""
    hosts, *fields = text.partition("+")[0].split(":")
    counts = dict(field.partition("=")[::2] for field in fields if "=" in field)
    return hosts, counts, [field for field in fields if "=" not in field]
