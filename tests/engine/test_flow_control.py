"""The limit on the standard input that the engine has in flight."""

from contextlib import ExitStack

from gridtui.protocol.flow_control import WindowBudget

MIB = 2**20


def test_concurrent_windows_share_budget_and_release_it():
    budget = WindowBudget()
    for _ in range(2):
        with ExitStack() as stack:
            sizes = [stack.enter_context(budget.reserve_bytes(8 * MIB)) for _ in range(64)]
        assert (sizes[0], sizes[7], sizes[63]) == (8 * MIB, MIB, MIB // 4)
