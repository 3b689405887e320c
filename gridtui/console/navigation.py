"""The messages that a widget or screen posts to open another screen."""

from dataclasses import dataclass
from typing import Literal

from textual.message import Message


class NavigationRequest(Message):
    """The base of messages that bubble to the app, which handles them before any further input."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Textual stops a message from bubbling past its sender, which may be the poster's screen.
        self.set_sender(None)  # type: ignore[arg-type]


@dataclass
class ShowPage(NavigationRequest):
    """Switch to the top-level page `name`, one of PAGE_ACTIONS."""

    name: str


@dataclass
class ShowJob(NavigationRequest):
    """Close all screens above the Jobs page and select a job there."""

    job_id: int
    open_flow_tree: bool = False
    """Also open the flow screen for the job."""


@dataclass
class ShowSubjob(NavigationRequest):
    """Open the screen with a subjob's output, timeline and report."""

    subjob_id: str
    attempt_number: int | None = None
    """The attempt to show first. None means the latest."""


@dataclass
class ShowTimings(NavigationRequest):
    """Open the Timeline or the Stats screen for a job."""

    job_id: int
    screen_name: Literal["timeline", "stats"]
    replaces_screen: bool = False
    """Close the current screen first."""


@dataclass
class OpenShell(NavigationRequest):
    """Leave the console for a shell beside a subjob's attempt, by default its latest."""

    subjob_id: str
    attempt_number: int | None = None


@dataclass
class ShowFlow(NavigationRequest):
    """Open the flow screen for a flow job, or to write a new flow if `job_id` is None."""

    job_id: int | None


@dataclass
class ShowSubmitForm(NavigationRequest):
    """Open the submit form, with `path` in its File field."""

    path: str


@dataclass
class EditFile(NavigationRequest):
    """Open `path` in the editor, or show a notification if the file cannot be read."""

    path: str
