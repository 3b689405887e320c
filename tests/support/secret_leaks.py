"""A search for a secret in files, process metadata and command output."""

from contextlib import suppress
from pathlib import Path


def find_secret_leaks(secret: str, cli_env, *, include_environments=True) -> set[str]:
    """Return the files, /proc entries and commands of `cli_env` that expose `secret`."""
    proc_names = ["cmdline", "environ"] if include_environments else ["cmdline"]
    paths = [
        Path(f"/proc/{pid}/{name}") for pid in cli_env.list_process_ids() for name in proc_names
    ]
    paths += [path for path in cli_env.root_directory.rglob("*") if path.is_file()]
    locations = set()
    for path in paths:
        with suppress(OSError):
            if secret.encode() in path.read_bytes():
                locations.add(path.name)
    for command in "status 1", "events", "nodes":
        if secret in cli_env.run_cli(*command.split(), "--json").stdout:
            locations.add(command)
    return locations
