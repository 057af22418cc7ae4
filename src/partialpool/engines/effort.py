"""What an engine's work costs, by which its callers size their batches and choose their rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """Counted from a problem's size and never read from a clock, so that results repeat."""

    node: float  # rough seconds for the likelihood at one node
    batch: int = 1 << 14  # the most nodes to hold at once
    solves_each_ask: bool = False  # whether each call of a `Given` repeats the work on all the data
    costly_values: bool = False  # whether each value at each node costs ten times a normal one's
    node_values: int = 0  # how many values could be found in the time that each node takes first
    draw_nodes: int = 0  # where each node is costly: how many may stand for all draws of theta
    inner_nodes: int = 1  # rough numbers held for each node and value
    points: int = 0  # if answers are weighted points: how many each value has, over all nodes
