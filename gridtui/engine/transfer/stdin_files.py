"""The engine's side of the files that clients create in the state directory's `stdin`."""

import contextlib
import fcntl
from collections.abc import Iterable
from pathlib import Path

from gridtui.core.plan import StdinPlan, StdinSource
from gridtui.engine.clock import get_calendar_time
from gridtui.engine.step_templates import get_private_output_directory
from gridtui.errors import InvalidInputError
from gridtui.state_directory import StateDirectory

# A client locks a file only just after it has created it.
_MIN_EMPTY_FILE_AGE_SECONDS = 60


def retain_stdin_copies(
    state_directory: StateDirectory, job_id: int, plans: Iterable[StdinPlan | None]
) -> None:
    """Link the copies among `plans` into the job's directory, or raise InvalidInputError."""
    directory = get_private_output_directory(state_directory.path, job_id)
    for path in {Path(plan.path) for plan in plans if plan and plan.source is StdinSource.COPY}:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{path.name}.stdin").hardlink_to(path)
        except FileExistsError:
            pass
        except OSError as error:
            raise InvalidInputError(
                f"The standard input cannot be stored in {directory}: {error.strerror}."
            ) from None


def delete_unused_stdin_files(state_directory: StateDirectory) -> None:
    """Delete the files that no job's directory links to, and that no client has locked."""
    for path in state_directory.stdin_path.glob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            is_new = not status.st_size and (
                get_calendar_time() - status.st_mtime < _MIN_EMPTY_FILE_AGE_SECONDS
            )
            if status.st_nlink == 1 and not is_new and not is_locked_by_client(path):
                path.unlink()


def is_locked_by_client(path: Path) -> bool:
    """Return whether the client that created `path` is still running."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False
