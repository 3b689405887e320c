"""The notifications that the console currently shows."""

from dataclasses import dataclass


@dataclass(eq=False)
class Notification:
    """A message, with a severity of "information", "warning" or "error"."""

    text: str
    severity: str
    is_seen: bool = False
    """Whether the user has pressed a key or clicked since it appeared."""


class NotificationList:
    """The current notifications, oldest first.

    One that the user has seen stays with its screen. One that the latest input caused, such as
    "Submitted job 3", is also shown on the screen that the same input opens.
    """

    def __init__(self) -> None:
        self.items: list[Notification] = []

    def add_item(self, notification: Notification) -> None:
        """Append `notification`, which replaces any with the same text."""
        others = (item for item in self.items if item.text != notification.text)
        self.items = [*others, notification]

    def remove_item(self, notification: Notification) -> None:
        self.items = [item for item in self.items if item is not notification]

    def mark_all_seen(self) -> None:
        for item in self.items:
            item.is_seen = True

    def remove_seen_items(self) -> None:
        self.items = [item for item in self.items if not item.is_seen]
