"""The responses of a shell session. `runner.shared.shell_frames` defines the kinds of frames."""

from msgspec import Struct


class ShellOutput(Struct, frozen=True):
    """A frame from the session's node, or else a login prompt for its connection."""

    kind: int = 0
    prompt_text: str | None = None
    is_prompt_secret: bool = False
    data: bytes = b""
