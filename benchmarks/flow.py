"""Wall time of flow commands: a long chain over SSH, and `--tree` on the largest flows."""

import json
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from benchmarks.measurement import open_ssh_environment, report_row, report_under, time_command
from gridtui.formats.flow.source import MAX_ORDERS
from tests.support.cli_environment import CliEnvironment

CHAIN_ORDER_COUNT = 1000
LARGE_ORDER_COUNT = 10_000

type Shape = Callable[[list[str]], str]
"""A function that returns the flow notation for a list of order ids."""

SHAPES: dict[str, Shape] = {
    "chain": ">".join,
    "transfers": lambda ids: ">".join([ids[0], *(f"{b}({a}:k:k)" for a, b in pairwise(ids))]),
    "nested branches": lambda ids: "+".join(f"{a}>{b}" for a, b in pairwise(ids)),
    "two wide stages": lambda ids: ",".join(ids[::2]) + ">" + ",".join(ids[1::2]),
}


def write_flow(cli_env: CliEnvironment, shape: Shape, order_count: int) -> Path:
    ids = [f"order{number}" for number in range(order_count)]
    orders = {order_id: {"class": "/bin/true", "kv": {"k": order_id}} for order_id in ids}
    return cli_env.write_file("bench.flow", f"{shape(ids)}\n{json.dumps(orders, indent=1)}")


def main() -> None:
    with open_ssh_environment() as cli_env:
        for name, shape in SHAPES.items():
            elapsed = time_command(
                cli_env,
                "flow",
                "--tree",
                write_flow(cli_env, shape, LARGE_ORDER_COUNT),
                run_count=3,
            )
            report_under(f"check and draw {LARGE_ORDER_COUNT:,} orders: {name}", elapsed, 1, "s")
        flow_path = write_flow(cli_env, SHAPES["chain"], MAX_ORDERS + 1)
        elapsed = time_command(cli_env, "flow", flow_path, expected_exit_code=2)
        report_row(f"reject {MAX_ORDERS + 1:,} orders", f"{elapsed:.2f} s")

        cli_env.run_cli("run", "--nodes", "node1", "--", "true")
        for name in ("chain", "transfers"):
            flow_path = write_flow(cli_env, SHAPES[name], CHAIN_ORDER_COUNT)
            elapsed = time_command(cli_env, "flow", "--nodes", "node1", flow_path, run_count=3)
            report_under(
                f"each of {CHAIN_ORDER_COUNT:,} orders over SSH: {name}",
                1000 * elapsed / CHAIN_ORDER_COUNT,
                5,
                "ms",
            )


if __name__ == "__main__":
    main()
