"""The errors that are shown to users, and the exit codes that scripts rely on."""

from enum import IntEnum
from typing import ClassVar

MAX_MESSAGE_LINE_LENGTH = 1000
MAX_MESSAGE_LINES = 400


class ExitCode(IntEnum):
    """The documented exit codes. `formats.placement` defines 115 to 117."""

    OK = 0
    FAILED = 1
    USAGE = 2
    CANCELLED = 3
    ENGINE_UNAVAILABLE = 4
    ACCESS_DENIED = 77
    NAME_LOCKED = 87
    START_PROGRAM_FAILED = 114
    BROKEN_PIPE = 141


def shorten_message(message: str) -> str:
    """Remove the middle of each overlong line of `message`, and any lines beyond the limit.

    A message may quote input of any size, and its start and end have the subject and the cause.
    """
    if len(message) <= MAX_MESSAGE_LINES:  # It is too short to exceed either limit.
        return message
    lines = message.split("\n", MAX_MESSAGE_LINES)
    if len(lines) > MAX_MESSAGE_LINES:
        lines[-1] = f"[{lines[-1].count('\n') + 1:,} more lines]"
    kept_length = MAX_MESSAGE_LINE_LENGTH // 5
    return "\n".join(
        f"{line[:kept_length]}[...]{line[-kept_length:]}"
        if len(line) > MAX_MESSAGE_LINE_LENGTH
        else line
        for line in lines
    )


class GridtuiError(Exception):
    """The base of all errors that are shown to the user without a traceback.

    Callers distinguish errors by class, and never by the text of `message`.
    """

    code: ClassVar[str]
    """Identifies the class in the engine's error responses."""
    exit_code: int

    def __init__(self, message: str, hint: str = "") -> None:
        """Create an error.

        Args:
            message: Names the thing and the cause, and a next step that suits every front end.
            hint: A next step that applies only at the command line, such as an option to pass.
        """
        self.message = shorten_message(message)
        self.hint = shorten_message(hint)
        super().__init__(self.message, self.hint)

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class InvalidInputError(GridtuiError):
    """A command, file or request is invalid, or does not apply to the job's current state."""

    code = "invalid-input"
    exit_code = ExitCode.USAGE


class JobTooLargeError(InvalidInputError):
    """A job has more subjobs than the limit, on any machine and under any configuration."""

    code = "job-too-large"


class InvalidPlacementError(GridtuiError):
    """A placement is empty, malformed or too large. `exit_code` identifies the case.

    `message` is the first diagnostic's line, and `hint` is the rest of the rendered diagnostics.
    """

    code = "invalid-placement"

    def __init__(self, diagnostics: str, exit_code: int) -> None:
        first_line, _, remaining_lines = diagnostics.partition("\n")
        super().__init__(first_line, remaining_lines)
        self.exit_code = exit_code


class NameLockedError(GridtuiError):
    """Another job holds the job's exclusive name. `supersede` or `force` overrides this."""

    code = "name-locked"
    exit_code = ExitCode.NAME_LOCKED


class AccessDeniedError(GridtuiError):
    """The caller's role on another user's engine does not permit the request."""

    code = "access-denied"
    exit_code = ExitCode.ACCESS_DENIED


class OutputUnavailableError(GridtuiError):
    """A subjob's output or report cannot be read, for example because its node is unreachable."""

    code = "output-unavailable"
    exit_code = ExitCode.FAILED


class NodeUnreachableError(OutputUnavailableError):
    """A request to a node has failed for lack of a connection, and may succeed later."""

    code = "node-unreachable"


class WaitTimeoutError(GridtuiError, TimeoutError):
    """A job has not ended within the caller's timeout. It continues to run."""

    code = "wait-timeout"
    exit_code = ExitCode.FAILED

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        # OSError has taken the two arguments for these attributes.
        self.errno = self.strerror = None


class EngineError(GridtuiError):
    """The engine cannot serve requests, for example because its disk is full."""

    code = "engine-error"
    exit_code = ExitCode.ENGINE_UNAVAILABLE


class EngineUnavailableError(EngineError):
    """No engine is listening, or the connection to it was lost."""

    code = "engine-unavailable"
