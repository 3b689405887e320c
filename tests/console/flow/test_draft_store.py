"""The draft that preserves the flow screen's text."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gridtui.console.screens.flow.draft_store import FlowDraftStore
from tests.support.cli_environment import wait_until


def reopen_draft(fake_engine, *texts):
    """Restore the draft, save each of `texts`, close it, and return the restored text."""
    store = FlowDraftStore(fake_engine.state_directory, pytest.fail)
    restored_text = store.restore_text()
    for text in texts:
        store.save_text(text)
    store.close()
    return restored_text


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.text("ab\r\n売声", max_size=6), min_size=1, max_size=6))
def test_last_text_is_restored_after_any_edits(fake_engine, texts):
    reopen_draft(fake_engine, *texts)
    assert reopen_draft(fake_engine) == reopen_draft(fake_engine) == texts[-1]
    assert len(list(fake_engine.state_directory.path.glob("drafts/*"))) == bool(texts[-1])


def test_concurrent_consoles_keep_separate_drafts(fake_engine):
    first = FlowDraftStore(fake_engine.state_directory, pytest.fail)
    first.save_text("one")
    # The draft is written and locked in a background thread.
    wait_until(
        lambda: any(
            file.stat().st_size for file in fake_engine.state_directory.path.glob("drafts/*")
        )
    )
    assert reopen_draft(fake_engine, "two") == ""
    first.close()
    assert {reopen_draft(fake_engine, ""), reopen_draft(fake_engine, "")} == {"one", "two"}
