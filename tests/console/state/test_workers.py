"""Tests of the console's background calls to the engine."""

import threading

from gridtui.console.state.workers import start_thread
from gridtui.protocol.responses import LoginPrompt
from tests.support.console_driver import run_console, type_keys, wait_for_text, wait_until


async def test_exit_does_not_wait_for_blocked_call(fake_engine):
    release = threading.Event()
    threads = []

    def block_thread():
        threads.append(threading.current_thread())
        release.wait()

    try:
        async with run_console(fake_engine) as pilot:
            start_thread(pilot.app, block_thread)
            await wait_until(pilot, lambda: threads)
        assert threads[0].is_alive()
        assert threads[0].daemon
    finally:
        release.set()


async def test_login_answer_is_not_overtaken_while_previous_answer_is_blocked(
    fake_engine, monkeypatch
):
    release = threading.Event()

    def answer_prompt(prompt_id, text):
        if prompt_id == 1:
            release.wait(30)
        fake_engine.recorded_requests.append((prompt_id, text))

    monkeypatch.setattr(fake_engine, "answer_prompt", answer_prompt)
    async with run_console(fake_engine) as pilot:
        prompts = [LoginPrompt(number, "node5", f"Code {number}:", False) for number in (1, 2)]
        fake_engine.publish_changes(prompts=prompts)
        for number, key in ((1, "a"), (2, "b")):
            await wait_for_text(pilot, f"Code {number}:")
            await type_keys(pilot, key, "enter")
        await pilot.pause(0.1)
        release.set()
        await wait_until(pilot, lambda: len(fake_engine.recorded_requests) == 2)
    assert fake_engine.recorded_requests == [(1, "a"), (2, "b")]
