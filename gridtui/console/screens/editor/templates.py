"""The text with which the editor starts a new or empty file. Each template is valid as it is."""

from collections.abc import Iterable
from pathlib import Path

from gridtui.client.file_validation import FileKind, detect_file_kind
from gridtui.config.settings import LOCAL_NAME
from gridtui.formats.nodesets import get_natural_sort_key
from gridtui.formats.placement import parse_placement
from gridtui.state_directory import StateDirectory

_PLACEMENT_TEMPLATE = """\
# A line for each subjob: DATA_ID,NODE[,NODE...][;INFO]
# The nodes hold the data. The subjob gets INFO in UGPSM_DATAINFO.
FORMATID=0101
DATA0001,{0};part1
DATA0002,{1};part2
"""
_TEMPLATES = {
    FileKind.JOB: """\
# The kind is task, grid, array, each, sweep, split, nodes or flow.
kind = "task"
command = ["echo", "hello"]
# time_limit = "1h"
# retries = 2

# [schedule]
# cron = "0 2 * * *"
""",
    FileKind.FLOW: """\
fetch > report

{
  "fetch": {"class": "echo", "exec": "fetching"},
  "report": {"class": "echo", "exec": "reporting"}
}
""",
    # Every line is a comment, so that saving the template changes no setting.
    FileKind.CONFIG: """\
# [defaults]
# queue = "main"

# [queues.main]
# nodes = ["node[1-4]"]
# time_limit = "4h"

# [nodes."node[1-4]"]
# slots = 8

# [console]
# theme = "light"
""",
    FileKind.HOLIDAYS: """\
# A date on each line, and any text after it:
# 2030-01-01 New Year's Day
""",
}


def detect_new_file_kind(path: Path) -> FileKind:
    """Return the kind of a file at `path` that has no keys yet. TOML is a job by default."""
    kind = detect_file_kind(str(path), b"")
    is_config_path = path.absolute() in StateDirectory.from_environ().config_paths
    if kind is FileKind.CONFIG and not (is_config_path or "config" in path.name.lower()):
        return FileKind.JOB
    return kind


def build_template(kind: FileKind, node_names: Iterable[str]) -> bytes:
    """Return the template of `kind`. A placement's has the first two usable `node_names`."""
    if kind is not FileKind.PLACEMENT:
        return _TEMPLATES[kind].encode()
    names = sorted(node_names, key=get_natural_sort_key)[:2] or [LOCAL_NAME]
    template = _PLACEMENT_TEMPLATE.format(names[0], names[-1]).encode()
    # A configured name may be longer than a placement allows.
    return build_template(kind, []) if parse_placement(template).diagnostics else template
