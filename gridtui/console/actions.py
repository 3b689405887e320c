"""The named actions and their default keys.

The key bar, the help and the command palette list these, and `[console.keys]` remaps them by id.
"""

from typing import NamedTuple

from textual.binding import Binding, BindingType


class ActionSpec(NamedTuple):
    """The default keys and the descriptions of one named action."""

    keys: str
    label: str
    help_text: str = ""
    textual_action: str = ""
    """The Textual action to run. The default is the action's id, without its prefix."""
    is_listed: bool = True
    """Whether the help and the command palette list the action."""


def _declare_operation(name: str, key: str, label: str, help_text: str) -> dict[str, ActionSpec]:
    return {name: ActionSpec(key, label, help_text, f"operation('{name}')")}


def _declare_page(name: str, key: str, help_text: str) -> dict[str, ActionSpec]:
    return {name: ActionSpec(key, name.title(), help_text, f"app.show_page('{name}')")}


def _declare_editor(name: str, keys: str, label: str, action: str = "") -> dict[str, ActionSpec]:
    return {f"editor.{name}": ActionSpec(keys, label, textual_action=action)}


def _declare_motion(name: str, keys: str, label: str, action: str = "") -> dict[str, ActionSpec]:
    """Return an editor motion and its variant with shift, which extends the selection."""
    action = action or f"move('{name}', {{}})"
    modifiers, plus, key = keys.partition(",")[0].rpartition("+")
    selecting_variant = ActionSpec(
        keys=f"{modifiers}{plus}shift+{key}",
        label=f"Select: {label.lower()}",
        textual_action=action.format(True),
        is_listed=False,
    )
    motion = _declare_editor(name, keys, label, action.format(False))
    return motion | {f"editor.select_{name}": selecting_variant}


def _list_motions(names: str) -> str:
    return " ".join(f"{name} select_{name}" for name in names.split())


ACTIONS: dict[str, ActionSpec] = {
    # The id of the Jobs page is "queue", which users' `[console.keys]` tables refer to.
    "queue": ActionSpec("1", "Jobs", "Show jobs and their subjobs", "app.show_page('queue')"),
    **_declare_page("panes", "2", "Show the pinned output, side by side"),
    **_declare_page("nodes", "3", "Show the nodes"),
    **_declare_page("events", "4", "Show the event log"),
    **_declare_page("settings", "5", "Show each setting and its source"),
    **_declare_page("schedules", "6", "Show the schedules and their next runs"),
    "new": ActionSpec("n", "New job", "Submit a job", "app.new_job"),
    "open": ActionSpec("e", "Edit", "Edit a placement, flow or job file", "app.pick_file"),
    "flow": ActionSpec("F", "Flow", "Write a flow and see its tree", "app.flow"),
    "engine": ActionSpec("E", "Start engine", "Start a stopped engine", "app.start_engine"),
    "help": ActionSpec("question_mark,f1", "Help", "Explain this screen and its keys", "app.help"),
    "palette": ActionSpec("colon", "Commands", "Find any action by name", "app.command_palette"),
    "redraw": ActionSpec("ctrl+l", "Redraw", "Repaint the whole terminal", "app.redraw"),
    "quit": ActionSpec("q", "Quit", "Close the console. Jobs continue", "app.quit"),
    "back": ActionSpec("escape", "Back", "Clear marks, then the filter, then go back"),
    "next-panel": ActionSpec("tab", "Next panel", "Move to the next panel"),
    "zoom": ActionSpec("z", "Zoom", "Maximise or restore the panel"),
    # Movement in a table or pane
    "down": ActionSpec("down,j", "Down", "Move down", "move(1)"),
    "up": ActionSpec("up,k", "Up", "Move up", "move(-1)"),
    "page-down": ActionSpec("pagedown,ctrl+d", "Page down", "Move a page down", "page(1)"),
    "page-up": ActionSpec("pageup,ctrl+u", "Page up", "Move a page up", "page(-1)"),
    "top": ActionSpec("home,g", "Top", "Go to the start"),
    "bottom": ActionSpec("end,G", "Bottom", "Go to the end"),
    "left": ActionSpec("left", "Left", "Scroll left", "shift(-1)"),
    "right": ActionSpec("right", "Right", "Scroll right", "shift(1)"),
    # Tables
    "select": ActionSpec("enter", "Open", "Open the row"),
    "filter": ActionSpec("slash", "Filter", "Show only the rows that match"),
    "mark": ActionSpec("space", "Mark", "Mark the row, so that actions apply to it"),
    "mark-all": ActionSpec("asterisk", "Mark all", "Mark every row that is shown"),
    # The Jobs screen
    "failures": ActionSpec(
        "f", "Failures", "Show only unknown, blocked and failed subjobs, or all"
    ),
    "sort": ActionSpec("s", "Sort", "Choose the column to sort by"),
    "reverse": ActionSpec("S", "Reverse", "Reverse the sort order"),
    "history": ActionSpec("H", "History", "Show all ended jobs, or only the latest"),
    "columns": ActionSpec("v", "Variables", "Add columns for pseudo-variables"),
    "tree": ActionSpec("t", "Tree", "Show a flow's live tree"),
    "timeline": ActionSpec(
        "T", "Timeline", "Show when and where each subjob ran", "timings('timeline')"
    ),
    "stats": ActionSpec("i", "Stats", "Show where the job's time went", "timings('stats')"),
    "pin": ActionSpec("p", "Pin", "Pin the subjob's output to Panes, or unpin it"),
    **_declare_operation(
        "cancel", "x", "Cancel", "Send SIGTERM, and SIGKILL after cancel_wait_time"
    ),
    **_declare_operation("kill", "X", "Kill now", "Send SIGKILL without waiting"),
    **_declare_operation("rerun", "r", "Rerun", "Rerun the subjobs that did not succeed"),
    **_declare_operation("reload", "R", "Reload", "Read the job's files again, and rerun"),
    **_declare_operation("move", "m", "Move", "Move pending subjobs to another node"),
    **_declare_operation("note", "M", "Note", "Leave a note for the next shift"),
    **_declare_operation("hold", "h", "Hold", "Prevent pending subjobs from starting"),
    **_declare_operation("release", "u", "Release", "Undo a hold"),
    **_declare_operation("suspend", "Z", "Suspend", "Stop running subjobs, and hold the others"),
    **_declare_operation("resume-subjobs", "C", "Resume", "Undo a suspend"),
    **_declare_operation("signal", "K", "Signal", "Send a signal to running subjobs"),
    "shell": ActionSpec("exclamation_mark", "Shell", "Open a shell beside the subjob"),
    **_declare_operation("accept", "a", "Accept", "Count an ended subjob as a warning"),
    **_declare_operation("give-up", "U", "Give up", "Count unreachable subjobs as lost"),
    **_declare_operation("priority", "P", "Priority", "Change a job's priority"),
    **_declare_operation("forget", "D", "Forget", "Remove an ended job from the history"),
    # Output panes and the subjob screen
    "search": ActionSpec("slash", "Search", "Search the whole file"),
    "next-match": ActionSpec("n", "Next", "Go to the next match", "match(1)"),
    "previous-match": ActionSpec("N", "Previous", "Go to the previous match", "match(-1)"),
    "follow": ActionSpec("f,space", "Follow", "Follow the end of the file, or pause"),
    "wrap": ActionSpec("w", "Wrap", "Wrap or truncate long lines"),
    "colour": ActionSpec("c", "Colour", "Show the output's colours, or plain text"),
    "stream": ActionSpec("s", "Stream", "Show standard output, standard error or the out file"),
    "earlier": ActionSpec(
        "left_square_bracket", "Earlier", "Show the previous attempt", "attempt(-1)"
    ),
    "later": ActionSpec("right_square_bracket", "Later", "Show the next attempt", "attempt(1)"),
    "variables": ActionSpec("v", "Variables", "Swap the report and the pseudo-variables"),
    # The timeline and the statistics
    "timeline.open": ActionSpec("enter", "Open", "Show the subjob under the cursor"),
    "timeline.zoom-in": ActionSpec(
        "plus,equals_sign", "In", "Zoom in on the cursor", "zoom_time(1)"
    ),
    "timeline.zoom-out": ActionSpec("minus", "Out", "Zoom out", "zoom_time(-1)"),
    "timeline.fit": ActionSpec("0", "Fit", "Show the whole job"),
    "timeline.pan-left": ActionSpec(
        "less_than_sign", "Pan left", "Show earlier times", "pan_time(-1)"
    ),
    "timeline.pan-right": ActionSpec(
        "greater_than_sign", "Pan right", "Show later times", "pan_time(1)"
    ),
    "timeline.next": ActionSpec("right,l", "Next bar", "Move to the next bar or gap", "step(1)"),
    "timeline.previous": ActionSpec(
        "left,h", "Previous bar", "Move to the previous bar or gap", "step(-1)"
    ),
    "timeline.start": ActionSpec("home,g", "Start", "Go to the job's start", "jump(-1)"),
    "timeline.end": ActionSpec("end,G", "End", "Go to the job's end", "jump(1)"),
    "timeline.critical": ActionSpec(
        "c", "Critical", "Go back along the critical path", "find_critical(-1)"
    ),
    "timeline.next-critical": ActionSpec(
        "C", "Next critical", "Go forward along the critical path", "find_critical(1)"
    ),
    "timeline.failure": ActionSpec("f", "Failure", "Go to the next failed attempt", "find_failure"),
    "timeline.rows": ActionSpec("v", "Rows", "Show a row for each slot, or for each node"),
    "compare": ActionSpec("c", "Compare", "Compare with another job"),
    # Nodes
    "check": ActionSpec("c", "Check", "Test the node and suggest fixes"),
    "login": ActionSpec("l", "Log in", "Connect, and answer the login prompts"),
    **_declare_operation("drain", "d", "Drain", "Start no more subjobs on the node"),
    **_declare_operation("resume", "u", "Resume", "Undo a drain"),
    # Schedules
    "run-schedule": ActionSpec("r", "Run now", "Submit an extra run", "change_schedule('run')"),
    "pause-schedule": ActionSpec("h", "Pause", "Skip the runs", "change_schedule('pause')"),
    "resume-schedule": ActionSpec("u", "Resume", "Undo a pause", "change_schedule('resume')"),
    "edit-schedule": ActionSpec("c", "Change", "Edit the schedule's job file"),
    "remove-schedule": ActionSpec(
        "D", "Remove", "Remove the schedule", "change_schedule('remove')"
    ),
    # Settings
    "next-queue": ActionSpec(
        "right_square_bracket", "Next queue", "Show the next queue's settings"
    ),
    "configure": ActionSpec("c", "Configure", "Edit your configuration"),
    "theme": ActionSpec("t", "Theme", "Try the next theme"),
    # The submit form
    "submit": ActionSpec("enter", "Submit", "Submit the job"),
    "dry-run": ActionSpec("ctrl+r", "Dry run", "Show what would run where, and run nothing"),
    "save-job": ActionSpec("ctrl+s", "Save", "Save the form as a job file"),
    # The flow screen
    "flow.run": ActionSpec("ctrl+r,f5", "Run", "Submit the flow, to run in the current directory"),
    "flow.save": ActionSpec("ctrl+s,f2", "Save", "Save the text as a flow file"),
    "flow.problem": ActionSpec("ctrl+n,f8", "Problem", "Go to the next problem"),
    "flow.clear": ActionSpec("ctrl+o,f4", "Clear", "Start a new flow. ctrl+z restores this one"),
    "flow.open": ActionSpec("enter", "Open", "Show the order's output and report"),
    "flow.failure": ActionSpec("f", "Failure", "Go to the first order that failed"),
    # The editor's screen
    **_declare_editor("save", "ctrl+s,f2", "Save"),
    **_declare_editor("submit", "ctrl+r,f5", "Submit"),
    **_declare_editor("next_problem", "ctrl+n,f8", "Next problem", "problem(1)"),
    **_declare_editor("previous_problem", "f7", "Previous problem", "problem(-1)"),
    **_declare_editor("mend", "ctrl+t,f4", "Fix", "fix"),
    **_declare_editor("mend_all", "f9", "Fix all", "fix_all"),
    **_declare_editor("find", "ctrl+f", "Find", "search('find')"),
    **_declare_editor("find_next", "f3", "Find next"),
    **_declare_editor("replace", "ctrl+e", "Replace", "search('replace')"),
    **_declare_editor("go_to_line", "ctrl+g", "Go to line"),
    **_declare_editor("save_copy", "ctrl+o", "Save a copy"),
    **_declare_editor("next_pane", "f6,shift+tab,tab", "Next pane"),
    **_declare_editor("next_encoding", "f10", "Next encoding"),
    **_declare_editor("toggle_gauges", "f12", "Show or hide the gauges"),
    **_declare_editor("back", "escape", "Back"),
    # The editor's text
    **_declare_motion("left", "left", "Left"),
    **_declare_motion("right", "right", "Right"),
    **_declare_motion("word_left", "ctrl+left,alt+b", "Word left"),
    **_declare_motion("word_right", "ctrl+right,alt+f", "Word right"),
    **_declare_motion("home", "home", "Start of line"),
    **_declare_motion("end", "end", "End of line"),
    **_declare_motion("up", "up", "Up", "rows(-1, {})"),
    **_declare_motion("down", "down", "Down", "rows(1, {})"),
    **_declare_motion("page_up", "pageup", "Page up", "pages(-1, {})"),
    **_declare_motion("page_down", "pagedown", "Page down", "pages(1, {})"),
    **_declare_motion("top", "ctrl+home,ctrl+u", "Start of file"),
    **_declare_motion("bottom", "ctrl+end,ctrl+d", "End of file"),
    **_declare_editor("backspace", "backspace", "Delete left", "delete('left')"),
    **_declare_editor("delete", "delete", "Delete right", "delete('right')"),
    **_declare_editor("delete_word", "ctrl+w", "Delete previous word", "delete('word_left')"),
    **_declare_editor("delete_next_word", "alt+d", "Delete next word", "delete('word_right')"),
    **_declare_editor("select_all", "ctrl+a", "Select all"),
    **_declare_editor("cut", "ctrl+x", "Cut"),
    **_declare_editor("copy", "ctrl+c", "Copy"),
    **_declare_editor("paste", "ctrl+v", "Paste"),
    **_declare_editor("undo", "ctrl+z", "Undo"),
    **_declare_editor("redo", "ctrl+y", "Redo"),
    **_declare_editor("new_line", "enter,ctrl+j", "New line"),
    **_declare_editor("complete", "tab", "Complete a node name"),
    **_declare_editor("mark", "ctrl+k,ctrl+@", "Start or stop selecting"),
    # The editor's prompt and panels
    **_declare_editor("prompt_accept", "enter", "OK", "accept"),
    **_declare_editor("prompt_next", "down", "Next", "find(False)"),
    **_declare_editor("prompt_previous", "up", "Previous", "find(True)"),
    **_declare_editor("prompt_switch", "tab", "Switch", "switch_field"),
    **_declare_editor("replace_all", "ctrl+r", "Replace all"),
    **_declare_editor("problems_down", "down,j", "Next problem", "screen.problem(1)"),
    **_declare_editor("problems_up", "up,k", "Previous problem", "screen.problem(-1)"),
    **_declare_editor("problems_edit", "enter", "Edit here", "screen.back"),
    **_declare_editor("nodes_down", "down,j", "Scroll down", "pan(1)"),
    **_declare_editor("nodes_up", "up,k", "Scroll up", "pan(-1)"),
}
PAGE_ACTIONS = "queue panes nodes events settings schedules"
MOVEMENT_ACTIONS = "down up page-down page-up top bottom"
CONTROL_ACTIONS = "suspend resume-subjobs signal shell"
OPERATION_ACTIONS = "hold release kill accept give-up reload move note priority forget"
TEXT_EDITING_ACTIONS = (
    f"{_list_motions('left right word_left word_right home end')} "
    "backspace delete delete_word delete_next_word select_all cut copy paste undo redo"
)
TEXT_ROW_ACTIONS = _list_motions("up down page_up page_down top bottom")


def build_bindings(
    shown: str, hidden: str = "", *, prefix: str = "", priority: bool = True
) -> list[BindingType]:
    """Return the Textual bindings of named actions.

    Args:
        shown: Space-separated names of the actions that the key bar shows, in order.
        hidden: Space-separated names of the other actions to bind.
        prefix: Prepended to each name to form its id in ACTIONS, such as "editor.".
        priority: Run the action before the next key is routed, so that the rest of a burst of keys
            reaches the dialog that the action opens. Otherwise it queues behind earlier text.
    """
    bindings: list[BindingType] = []
    for name in f"{shown} {hidden}".split():
        action = ACTIONS[prefix + name]
        binding = Binding(
            action.keys,
            action.textual_action or name.replace("-", "_"),
            action.label,
            show=name in shown.split(),
            tooltip=action.help_text,
            id=prefix + name,
            priority=priority,
            system=not action.is_listed,
        )
        bindings.append(binding)
    return bindings
