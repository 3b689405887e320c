"""The message that the Jobs screen shows while there are no jobs."""

from gridtui.console.text.formatting import StyledLine, make_line, measure_width
from gridtui.console.widgets.canvas import Canvas
from gridtui.protocol.access import Role

_KEY_HINTS = {
    "n": "Submit a job",
    "e": "Edit a placement, flow or job file",
    "F": "Write a flow",
    "?": "List all keys",
}
_EXAMPLE_COMMANDS = {
    "gridtui run -- ./nightly.sh": "one command",
    "gridtui grid sales.placement -- ./total.sh": "one subjob per data id",
    "gridtui demo": "a tour, on a sample grid",
}


class WelcomeMessage(Canvas):
    """A centred list of the keys and shell commands that start a first job."""

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        engine_state = self.context.engine_state
        if not engine_state.is_connected:
            lines = [make_line("Waiting for the engine…", "muted")]
        elif engine_state.role is Role.OWNER:
            lines = _build_welcome_lines()
        else:
            lines = [make_line("The engine's owner has no jobs yet", "bold")]
        indent = " " * max(0, (width - max(map(measure_width, lines))) // 2)
        return [[]] * ((height - len(lines)) // 2) + [[(indent, ""), *line] for line in lines]


def _build_welcome_lines() -> list[StyledLine]:
    return [
        [("✔ ✔ ✔ ", "success"), ("● ● ", "primary"), ("○ ○ ○", "muted")],
        [],
        [("No jobs yet", "bold")],
        [],
        *(
            make_line(f"{key}  ", "primary bold") + make_line(hint)
            for key, hint in _KEY_HINTS.items()
        ),
        [],
        [("Or from a shell:", "muted")],
        *(
            make_line(f"{command:<44}", "secondary") + make_line(description, "muted")
            for command, description in _EXAMPLE_COMMANDS.items()
        ),
    ]
