"""Chooses the input for the console: mostly its least used actions, and otherwise anything."""

import asyncio
import string
from collections import Counter

from textual import events
from textual.geometry import Size
from textual.keys import Keys, _character_to_key, key_to_character

from gridtui.console.navigation import ShowJob
from gridtui.core.plan import JobKind
from gridtui.protocol.access import Role
from tests.stress.random_input.hostile_text import PLAUSIBLE_TEXTS, generate_hostile_text

_SPECIAL_KEYS = [key.value for key in Keys if not key.value.startswith("<")]
_COMMON_KEYS = ["enter", "tab", "down", "down", "up", "escape", "space", "backspace", "end"]
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " 売é🙂"
_USUAL_SIZES = [(80, 24), (80, 24), (100, 30), (160, 50)]


class RandomUser:
    """Sends input to `app`, and disturbs `grid`. Each method returns a description of its step."""

    def __init__(self, app, grid, rng):
        self._app = app
        self._grid = grid
        self._rng = rng
        self.action_counts = Counter()
        """How often each action's key was pressed, by the action's id."""
        self._method_counts = Counter()
        self.may_change_role = False

    async def take_step(self):
        weights = {
            self._press_rarest_action: 40,
            self._press_common_key: 14,
            self._press_any_key: 6,
            self._press_burst: 3,
            self._click_mouse: 10,
            self._scroll_mouse: 3,
            self._paste_text: 10,
            self._resize_randomly: 6,
            self._show_job: 2,
            self._disturb_grid: 2,
        }
        (send_input,) = self._rng.choices(list(weights), weights.values())
        description = send_input()
        await asyncio.sleep(self._rng.choices([0.001, 0.03, 0.4, 2], [3, 30, 4, 1])[0])
        return description

    def resize_terminal(self, width, height):
        size = self._app._driver._size = Size(width, height)
        self._app.post_message(events.Resize(size, size))
        return f"resize {width}x{height}"

    def _press_key(self, key):
        if len(key) == 1:
            self._app.post_message(events.Key(_character_to_key(key), key))
        else:
            self._app.post_message(events.Key(key, key_to_character(key)))
        return f"press {key}"

    def _press_rarest_action(self):
        candidates = [
            active
            for _, active in sorted(self._app.screen.active_bindings.items())
            if not active.binding.system
        ]
        best_rank = min(map(self._rank_action, candidates), default=None)
        # Where every action has had its turn, escape is the way to the screens that have not.
        if best_rank is None or (best_rank[0] and self._rng.random() < 0.3):
            return self._press_key("escape")
        active = self._rng.choice([a for a in candidates if self._rank_action(a) == best_rank])
        name = _get_action_name(active)
        self.action_counts[name] += 1
        self._method_counts[active.binding.action.partition("(")[0]] += 1
        return f"{self._press_key(active.binding.key)} ({name})"

    def _rank_action(self, active):
        """Rank rare actions first, and among them those that are likely to open a new screen."""
        binding = active.binding
        return (
            self.action_counts[_get_action_name(active)],
            not (binding.id and binding.action.startswith("app.")),
            not binding.id,
            self._method_counts[binding.action.partition("(")[0]],
        )

    def _press_common_key(self):
        return self._press_key(self._rng.choice(_COMMON_KEYS))

    def _press_any_key(self):
        return self._press_key(self._rng.choice(self._rng.choice([_SPECIAL_KEYS, _CHARACTERS])))

    def _press_burst(self):
        """Send several inputs at once, as a slow connection does."""
        inputs = [self._press_common_key, self._press_any_key, self._click_mouse, self._paste_text]
        return ", ".join(
            send_input() for send_input in self._rng.choices(inputs, [4, 4, 1, 1], k=5)
        )

    def _pick_cell(self):
        width, height = self._app.size
        y = self._rng.choices([self._rng.randrange(height), height - 1], [6, 1])[0]
        return self._rng.randrange(width), y

    def _post_mouse_event(self, event_type, x, y, button):
        self._app.post_message(event_type(None, x, y, 0, 0, button, False, False, False))

    def _click_mouse(self):
        """Click, double-click or drag."""
        start = end = self._pick_cell()
        if self._rng.random() < 0.2:
            end = self._pick_cell()
        button, click_count = self._rng.choice([(1, 1), (1, 1), (1, 2), (3, 1)])
        for _ in range(click_count):
            self._post_mouse_event(events.MouseDown, *start, button)
            self._post_mouse_event(events.MouseMove, *end, button)
            self._post_mouse_event(events.MouseUp, *end, button)
        return f"click button {button} from {start} to {end}, {click_count} times"

    def _scroll_mouse(self):
        event_type = self._rng.choice([events.MouseScrollUp, events.MouseScrollDown])
        cell = self._pick_cell()
        self._post_mouse_event(event_type, *cell, 0)
        return f"{event_type.__name__} at {cell}"

    def _paste_text(self):
        text = self._rng.choice(
            [generate_hostile_text(self._rng), self._rng.choice(PLAUSIBLE_TEXTS)]
        )
        self._app.post_message(events.Paste(text))
        description = f"paste {text[:100]!a} ({len(text)} characters)"
        return (
            f"{description}, {self._press_key('enter')}"
            if self._rng.random() < 0.4
            else description
        )

    def _resize_randomly(self):
        rng = self._rng
        if tuple(self._app.size) not in _USUAL_SIZES and rng.random() < 0.8:
            return self.resize_terminal(*rng.choice(_USUAL_SIZES))
        width = rng.randint(1, rng.choice([8, 40, 200]))
        return self.resize_terminal(width, rng.randint(1, rng.choice([4, 12, 50])))

    def _show_job(self):
        """Select any job, as a new job is after a submit, so that each kind gets input."""
        jobs = list(self._app.context.engine_state.jobs.values())
        if self._app.screen.is_modal or not jobs:
            return self._press_common_key()
        job = self._rng.choice(jobs + [job for job in jobs if job.kind is JobKind.FLOW] * 3)
        self._app.post_message(ShowJob(job.id, open_flow_tree=job.kind is JobKind.FLOW))
        return f"show job {job.id}"

    def _disturb_grid(self):
        match self._rng.randrange(4):
            case 0:
                self._grid.toggle_node("node3")
                return "toggle node3"
            case 1:
                roles = [Role.OWNER, Role.OWNER, Role.OWNER, Role.OPERATOR, Role.VIEWER]
                role = self._rng.choice(roles) if self.may_change_role else Role.OWNER
                self._grid.reconnect_clients(role)
                return f"reconnect as {role.name}"
            case _:
                self._grid.request_password()
                return "request a password"


def _get_action_name(active):
    return active.binding.id or f"{type(active.node).__name__}.{active.binding.action}"
