"""Removes from a response what only the engine's owner may see."""

from msgspec import structs

from gridtui.config.settings import DEFAULT_SETTINGS, SETTING_DEFINITIONS
from gridtui.config.value_types import HOOK_TYPE
from gridtui.core.events import Event, EventKind
from gridtui.core.reporting.views import JobDetailView
from gridtui.protocol.responses import (
    EngineStatusResponse,
    ErrorResponse,
    ScheduleView,
    WatchUpdate,
)

# A hook or a `notify` command often holds a token.
_DEFAULT_HOOKS = {
    name: getattr(DEFAULT_SETTINGS, name)
    for name, definition in SETTING_DEFINITIONS.items()
    if definition.value_type is HOOK_TYPE
}


def redact_response(response: object) -> object:
    """Return `response` without hooks, and without excerpts of configuration or job files."""
    match response:
        case list():
            return list(map(redact_response, response))
        case Event():
            return _redact_event(response)
        case JobDetailView(settings=settings):
            return structs.replace(response, settings=structs.replace(settings, **_DEFAULT_HOOKS))
        case ScheduleView(last_omission=text):
            return structs.replace(response, last_omission=_remove_excerpts(text))
        case EngineStatusResponse(error_message=text):
            return structs.replace(response, error_message=_remove_excerpts(text))
        case ErrorResponse(message=text):
            return structs.replace(response, message=_remove_excerpts(text))
        case WatchUpdate(events=events, engine_error=text):
            events = list(map(_redact_event, events))
            return structs.replace(response, events=events, engine_error=_remove_excerpts(text))
    return response


def _redact_event(event: Event) -> Event:
    if event.kind in (EventKind.CONFIG, EventKind.MISSED):
        return structs.replace(event, text=_remove_excerpts(event.text))
    if event.kind is EventKind.HOOK and event.text.startswith("notify failed"):
        # The rest is the command's standard error, which may quote the command.
        return structs.replace(event, text=event.text.partition(": ")[0])
    return event


def _remove_excerpts(text: str) -> str:
    """Return the first line of an error, as the others may quote an invalid file."""
    return text.partition("\n")[0]
