"""The groups' rule for one model: which effect leads, and how many points it takes."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from partialpool.engines.nonlinear import rule, sums
from partialpool.engines.nonlinear.machine import Machine
from partialpool.engines.nonlinear.sketch import Sketch
from partialpool.integrate.importance.base_points import even_normals
from partialpool.model.curve import CurveModel, Values
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.simd import WIDTH
from partialpool.numerics.work import CHUNK, batches, each

_SHIFTS, MOST_POINTS = 4096, 1 << 16
_FINEST = 3
_ROUGH = 1.0  # a gain that ends the search for points, whose weights make up for it
_REACH = 6.0  # of a first grid, in SDs


@cache
def _sequence(dimensions: int) -> Floats:
    return np.ascontiguousarray(even_normals(dimensions, 0, _SHIFTS + MOST_POINTS))


@cache
def _symmetric_scores(dimensions: int, fineness: int) -> Floats:
    """(n, dimensions), with a standard normal's moments up to the third."""
    half = (
        np.eye(dimensions)
        if not fineness
        else even_normals(dimensions, 1, 1 + dimensions * 4**fineness)
    )
    half = np.linalg.solve(np.linalg.cholesky(half @ half.T / half.shape[1]), half)
    return np.ascontiguousarray(np.hstack([half, -half]).T)


@dataclass(frozen=True)
class GroupRule:
    machine: Machine
    groups: rule.Groups
    lead: int
    fineness: int = 0
    sketch: Sketch | None = None  # from which each search starts; else from the population

    @classmethod
    def of(cls, model: CurveModel, values: Values) -> "GroupRule":
        """It leads with the effect that leaves the others closest to normal, at one node."""
        data, mean, (codes,) = model.data, model.mean, model.data.linear.codes
        order = np.argsort(codes, kind="stable")
        rows, tape, owners = data.linear.take(order), mean.tape, mean.z_owners.tolist()
        assert rows.inputs is not None
        groups = rule.Groups(
            np.searchsorted(codes[order], np.arange(codes.max() + 3)),
            data.y[order],
            (data.count * data.size)[order],
            np.ascontiguousarray(rows.inputs.T),
            np.ascontiguousarray(rows.x.T),
            np.ascontiguousarray(rows.z[0].T),
            mean.x_owners,
            mean.z_owners,
            False,
            WIDTH,
        )
        moving = {
            c.owner
            for c in data.columns
            if any(v not in data.factors[0].constant for v, _ in c.parts)
        }
        steady, rules = [k for k, name in enumerate(tape.names) if name not in moving], []
        for lead in range(len(owners)):
            rest = {k for t, k in enumerate(owners) if t != lead}
            linear = not any(rest & tape.uses(tape.slopes[k]) for k in rest)
            rules.append(
                cls(Machine.of(tape, owners, lead, steady), groups._replace(linear=linear), lead)
            )
        some = np.arange(0, codes.max() + 1, codes.max() // 50 + 1)
        return next((r for r in rules if r.groups.linear), None) or min(
            rules, key=lambda r: r._doubt(values, some)
        )

    def _doubt(self, values: Values, groups: Ints) -> float:
        change = self.finer().log_marginals(values, groups) - self.log_marginals(values, groups)
        return float(np.nan_to_num(np.abs(change), nan=1e9).sum())

    @property
    def scores(self) -> Floats:
        others = len(self.groups.z_owners) - 1
        return (
            np.zeros((0, others))
            if self.groups.linear
            else _symmetric_scores(others, self.fineness)
        )

    @property
    def cost(self) -> float:
        passes = (3 if self.groups.linear else 10) + len(self.scores)
        each_pass = 2e-7 * (len(self.groups.starts) - 2) + 3e-9 * len(self.machine.steps) * len(
            self.groups.y
        )
        return passes * each_pass * self.groups.least / WIDTH

    def finer(self) -> "GroupRule":
        fineness = self.fineness + 1
        least = WIDTH << (fineness if self.groups.linear else fineness // 2)
        return replace(self, groups=self.groups._replace(least=least), fineness=fineness)

    def settled(self, values: Values, aim: float) -> tuple["GroupRule", float]:
        """The first that meets the `aim`, and its error in SDs. The later nodes are one SD from the first."""
        every, found = np.arange(len(self.groups.starts) - 2), self
        logs = found.log_marginals(values, every).sum(axis=1)
        while True:
            finer = found.finer().log_marginals(values, every).sum(axis=1)
            change = np.nan_to_num(finer - logs)
            error = float(np.abs(change[1:] - change[0]).max(initial=0))
            if error <= aim or found.fineness == _FINEST:
                return found, error
            found, logs = found.finer(), finer

    def _nodes(self, values: Values, groups: Ints) -> rule.Nodes:
        """With a root in which the first standard effect alone moves the lead."""
        q = values.root.shape[1]
        order = np.array([self.lead, *np.delete(np.arange(q), self.lead)])
        root = np.ascontiguousarray(values.root[:, order].transpose(1, 2, 0))
        lower = lanes.cholesky(lanes.product(root, root.swapaxes(0, 1)))[np.argsort(order)]
        values = values._replace(root=np.ascontiguousarray(lower.transpose(2, 0, 1)))
        centre, along = (
            self.sketch.standard_effects(values, groups)
            if self.sketch
            else (np.zeros((q, len(values.beta), len(groups))), np.eye(q, 1)[..., None])
        )
        ends = np.stack([centre - _REACH * along, centre + _REACH * along]).transpose(2, 3, 0, 1)
        groups = np.where(groups < 0, len(self.groups.starts) - 2, groups)
        beta = np.ascontiguousarray(values.beta)
        return rule.Nodes(beta, values.root, values.sigma**-2, groups, np.ascontiguousarray(ends))

    def log_marginals(self, values: Values, groups: Ints) -> Floats:
        """(K, J), without sigma's power or the rows' constants."""
        count = len(values.beta)

        def some(part: slice) -> Floats:
            nodes = self._nodes(values.take(part), groups)
            return sums.log_marginals(self.machine, self.groups, nodes, self.scores)

        return np.concatenate(each(some, batches(count, self.cost, CHUNK / len(groups))))

    def points(
        self, values: Values, groups: Ints, count: int, widen: float, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Effects (q, K, J, count), and their weights. A negative group is a new one."""
        scores, shifts = (
            _sequence(values.root.shape[1] - 1),
            _SHIFTS * rng.random((len(values.beta), len(groups))),
        )
        nodes, rough = self._nodes(values, groups), self.groups._replace(gain=_ROUGH)
        return sums.weighted_points(self.machine, rough, nodes, scores, shifts, count, widen)
