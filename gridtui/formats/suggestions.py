"""Finds the name that a user probably meant: a known synonym first, then a near spelling."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

_MAX_EDIT_DISTANCE = 2
_CHARACTERS_PER_EDIT = 3
_MAX_WORD_LENGTH = 200
_SEPARATOR_DELETION = str.maketrans("", "", "-_ ")
_NUMBER = re.compile("0*([0-9]+)")

# What other tools call each of gridtui's keys, options, commands and values. If a word is listed
# for several names, the first one that is a valid choice is suggested.
_SYNONYMS_BY_NAME = {
    "walltime": "wall wallclock",
    "time_limit": "timeout time walltime wall wallclock runtime maxtime maxruntime timelim",
    "cpus": "cpu cores ncpus threads ppn cpuspertask",
    "np": "ntasks ranks procs nprocs processes",
    "memory": "mem ram vmem",
    "gpus": "gpu ngpus gres",
    "slots": "cpus cpu cores ncpus jobs maxjobs",
    "retries": "retry maxretries attempts maxattempts tries",
    "retry_delay": "backoff retrywait retryinterval",
    "max_running": "jobs parallel parallelism concurrency maxparallel throttle",
    "max_failures": "halt failfast maxerrors",
    "cancel_wait_time": "grace graceperiod killwait",
    "out": "output stdout log logfile outfile",
    "err": "error stderr errfile",
    "stdin": "input",
    "rep": "report repfile",
    "temp": "tmp tmpdir tempdir scratch",
    "dir": "cwd wd workdir workingdir workingdirectory directory chdir",
    "env": "environment environ export vars variables",
    "send": "upload transfer transferfile basefile",
    "fetch": "download return outputs artifacts",
    "pre_exec": "before prolog prologue pre",
    "post_exec": "epilog epilogue cleanup post",
    "notify": "mail email mailuser onfailure",
    "command": "cmd run script exec program executable",
    "class": "command cmd run script program main",
    "kv": "args arguments params parameters values",
    "name": "jobname",
    "kind": "type",
    "type": "kind",
    "count": "array tasks size",
    "node": "nodes host hosts",
    "nodes": "node host hosts hostname nodelist servers sshlogin",
    "host": "hostname address ip",
    "user": "username login",
    "partition": "queue",
    "queue": "partition",
    "account": "project",
    "directives": "options extra sbatch qsub",
    "setup": "modules prolog prologue",
    "detach": "background nowait async",
    "sh": "shell bash script",
    "jar": "java",
    "process": "python function",
    "cancel": "kill stop abort qdel scancel",
    "status": "list ls ps jobs qstat squeue",
    "logs": "output tail cat",
    "submit": "qsub sbatch",
    "rerun": "retry restart resubmit",
    "hold": "pause",
    "release": "unhold",
    "shell": "ssh exec attach",
    "forget": "rm remove delete purge",
    "check": "validate lint",
    "succeeded": "success successful ok done completed",
    "failed": "fail failure error",
    "timed_out": "timeout",
    "queued": "pending",
}


def find_suggestion(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is a synonym or a misspelling of, or None."""
    choices_by_key = {_normalize_name(choice): choice for choice in choices}
    key = _normalize_name(word[:_MAX_WORD_LENGTH])
    if key not in choices_by_key:
        for name, synonyms in _SYNONYMS_BY_NAME.items():
            if f" {key} " in f" {synonyms} " and _normalize_name(name) in choices_by_key:
                return choices_by_key[_normalize_name(name)]
    return _find_near_spelling(key, choices_by_key)


class NodeNameMatcher:
    """Finds the configured node that an unconfigured name is a misspelling of.

    Names with different numbers are different nodes, however close their spelling is.
    """

    def __init__(self, configured_names: Iterable[str]) -> None:
        self.configured_names = frozenset(configured_names)
        self._names_by_numbers: dict[tuple[str, ...], dict[str, str]] = {}
        for name in sorted(self.configured_names):
            numbers, key = _split_node_name(name)
            self._names_by_numbers.setdefault(numbers, {})[key] = name

    def find_intended_name(self, name: str) -> str | None:
        if name in self.configured_names:
            return None
        numbers, key = _split_node_name(name)
        return _find_near_spelling(key, self._names_by_numbers.get(numbers, {}))


def describe_misspelled_node(name: str, intended_name: str) -> str:
    return (
        f'node {name} is not configured. Did you mean "{intended_name}"? '
        f'If not, add [nodes."{name}"] to the configuration'
    )


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().translate(_SEPARATOR_DELETION)


def _split_node_name(name: str) -> tuple[tuple[str, ...], str]:
    """Return the numbers in `name`, and its normalized form, both without leading zeros."""
    return tuple(_NUMBER.findall(name)), _normalize_name(_NUMBER.sub(r"\1", name))


def _find_near_spelling(key: str, choices_by_key: Mapping[str, str]) -> str | None:
    """Return the one choice that is closest to `key`, if it is only a few edits away.

    At equal distances, a choice with the same characters in another order is closer.
    """
    choices_by_distance: dict[tuple[int, bool], list[str]] = {}
    characters = set(key)
    for other_key, choice in choices_by_key.items():
        limit = min(_MAX_EDIT_DISTANCE, max(len(key), len(other_key)) // _CHARACTERS_PER_EDIT)
        lower_bound = max(abs(len(key) - len(other_key)), len(characters.difference(other_key)))
        if lower_bound <= limit and (distance := _count_edits(key, other_key, limit)) <= limit:
            has_other_characters = sorted(key) != sorted(other_key)
            choices_by_distance.setdefault((distance, has_other_characters), []).append(choice)
    closest = choices_by_distance[min(choices_by_distance)] if choices_by_distance else []
    return closest[0] if len(closest) == 1 else None


def _count_edits(first: str, second: str, limit: int) -> int:
    """Count the insertions, deletions, substitutions and transpositions from `first` to `second`.

    A result above `limit` is not exact.
    """
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    if not first or not second or not limit:
        return max(len(first), len(second))
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        remainders.append((first[2:], second[2:]))
    return 1 + min(_count_edits(*remainder, limit - 1) for remainder in remainders)
