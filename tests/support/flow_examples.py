"""Flows for tests: a standard example, and random flows with their expected dependencies."""

from itertools import pairwise
from typing import NamedTuple

from hypothesis import strategies as st

from gridtui.formats.flow import notation
from gridtui.formats.flow.graph import FlowGraph

EXAMPLE_FLOW = "A>B,C,D(A:a:c)>E(D:d:e),F(A:a2:f, B:b:f2)<J,K>I(J:j:i)+D>G>H+G>J!Z"
EXAMPLE_FLOW_DEPENDENCIES = {
    "A": "",
    **dict.fromkeys("BCD", "A"),
    "E": "BCD",
    "F": "ABCD",
    "G": "D",
    **dict.fromkeys("HJ", "G"),
    "K": "EF",
    "I": "EFJK",
    "Z": "",
}


def parse_flow_graph(text):
    return FlowGraph(notation.parse_notation(text))


def get_direct_dependencies(graph, order_id):
    """Return the orders that `order_id` depends on, with each join replaced by its orders."""
    return {
        order
        for dependency in graph.dependencies[order_id]
        for order in (
            [dependency] if dependency in graph.orders else graph.dependencies[dependency]
        )
    }


class RandomFlow(NamedTuple):
    """A generated notation, and the dependencies that it must parse to."""

    text: str
    dependencies: dict[str, set[str]]
    """The direct dependencies of every order except the finally order."""
    finally_order: str


@st.composite
def random_flows(draw, max_order_count=24):
    """Generate a flow. An order depends only on orders with lower numbers, so there is no cycle."""
    count = draw(st.integers(1, max_order_count))
    generator = draw(st.randoms(use_true_random=True))
    names = [generator.choice(["n{}", "B7.{}", "売上{}"]).format(number) for number in range(count)]
    dependencies = {}
    chains = []
    extra_wait_count = 0

    def format_order(name):
        sources = names[: names.index(name)]
        if not sources or generator.random() < 0.8:
            return name
        source = generator.choice(sources)
        dependencies[name].add(source)
        dependencies.setdefault(source, set())
        return f"{name}({source}:value:from+{source})"

    staged_names = set()
    awaited = []
    for number in range(generator.randint(1, 6)):
        indexes = sorted(generator.sample(range(count), generator.randint(1, count)))
        boundaries = sorted(
            generator.sample(range(1, len(indexes)), generator.randrange(min(len(indexes), 5)))
        )
        groups = [
            [names[n] for n in indexes[a:b]] for a, b in pairwise([0, *boundaries, len(indexes)])
        ]
        stages = []
        predecessors = []
        for group in groups:
            split = generator.randint(1, len(group)) if generator.random() < 0.3 else len(group)
            orders, awaited_names = group[:split], group[split:]
            if generator.random() < 0.1:
                extra_wait_count += 1
                awaited_names.append(f"wait{extra_wait_count}")
            for name in orders:
                dependencies.setdefault(name, set()).update(predecessors)
            staged_names.update(orders)
            awaited += [(name, orders) for name in awaited_names]
            stages.append(
                ",".join(map(format_order, orders))
                + ("<" + ",".join(awaited_names) if awaited_names else "")
            )
            predecessors = orders + awaited_names
        if (
            number
            and len(stages) > 1
            and not set("(<") & set(stages[0])
            and generator.random() < 0.5
        ):
            stages[:2] = [f"({stages[0]}){stages[1]}"]
        chains.append(generator.choice([">", " > ", "\n>"]).join(stages))
    for name, orders in awaited:
        dependencies.setdefault(name, set()).update([] if name in staged_names else orders)
    finally_order = generator.choice(["", "last"])
    return RandomFlow(
        "+".join(chains) + (finally_order and f"!{finally_order}"), dependencies, finally_order
    )
