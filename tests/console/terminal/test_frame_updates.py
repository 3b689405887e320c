"""The console's frame updates, replayed in a terminal emulator."""

import pyte
from rich.color import ColorSystem

from gridtui.console.navigation import EditFile
from gridtui.console.terminal.frame_buffer import FrameBuffer
from gridtui.console.textual_compat.driver import FrameUpdate
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)

SIZE = 130, 40


async def test_frame_updates_reproduce_every_screen(fake_engine, tmp_path, monkeypatch):
    lines = (f"D{n * 7919 % 1000},n{n % 7};売上{n**9}\n" for n in range(90))
    (path := tmp_path / "a.placement").write_text("FORMATID=0101\n" + "".join(lines))
    monkeypatch.setenv("GRIDTUI_HOME", str(tmp_path / "state"))
    frame_buffer = FrameBuffer(ColorSystem.TRUECOLOR)
    terminal = pyte.Screen(*SIZE)
    outputs = []
    stream = pyte.Stream(terminal)

    def display_update(screen, update):
        if update is not None:
            outputs.append(FrameUpdate(update, frame_buffer).render_segments(screen.app.console))
            stream.feed(outputs[-1])

    async with run_console(fake_engine, SIZE) as pilot:
        monkeypatch.setattr(pilot.app, "_display", display_update)
        pilot.app.refresh()

        def get_emulated_text():
            rows = (terminal.buffer[y] for y in range(SIZE[1]))
            return "\n".join("".join(row[x].data for x in range(SIZE[0])) for row in rows)

        async def press_and_compare(keys, expected_text):
            await type_keys(pilot, *keys.split())
            await wait_for_text(pilot, expected_text)
            await wait_until(pilot, lambda: get_emulated_text() == get_screen_text(pilot.app), keys)

        await press_and_compare("enter pagedown j j", "Subjobs of 4")
        await press_and_compare("r", "Rerun subjob")
        await press_and_compare("escape / 1 7", "/17")
        await press_and_compare("enter enter", "─ Timeline")
        pilot.app.post_message(EditFile(str(path)))
        await wait_for_text(pilot, "FORMATID")
        await press_and_compare("down down enter", "4:1")
        await press_and_compare("pagedown backspace f12", "modified")
    assert any("\x1b[r" in output for output in outputs)
