"""The rule for counts with two nested intercepts. It is exact where an inner group's few rows say little.

The effects have one numbering, in which the two factors take turns: group j of factor f has the code 2 j + f.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.data.labels import distinct, rank_integers
from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer
from partialpool.engines.by_group.lattice import InnerRows, Lattice, Members, Sharpness
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.model.count_data import totals
from partialpool.model.glmm import Glmm
from partialpool.model.mean import LinearMean
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints, membership, run_starts, runs
from partialpool.numerics.links import LOG
from partialpool.numerics.skewed import SCORES, WEIGHTS, Skewed
from partialpool.numerics.work import CHUNK, batches, chunks, each

_FOR_QUANTILES = 2.0  # the fineness by which a CDF needs more points than an integral does
_USUAL_POINTS = 48  # of the totals, at an information of 1: by this, work is divided and costed


class _Effects(NamedTuple):
    """Those of outer groups, or of inner ones within them."""

    outer: Ints
    inner: Ints | None
    with_outer: bool = True  # whether an inner group's is added to its outer group's


class NestedRule(Rule):
    model: Glmm
    factors = 2

    def __init__(self, model: Glmm) -> None:
        super().__init__(model, LinearMean(model.coefficients, model.terms.groups))
        data = self.data
        assert model.nested_intercepts is not None
        self.outer, self.inner = model.nested_intercepts
        self.owners = data.linear.codes[self.outer][data.factors[self.inner].example]
        self.members = membership(self.owners)
        self.rows = membership(data.linear.codes[self.inner])
        self.sharpness = _sharpness(model, self.inner, int(np.diff(self.members.indptr).max()))
        self.points = _USUAL_POINTS * self.sharpness.information**0.5
        self.blocks = self._blocks(np.arange(len(data.factors[self.outer])))
        per_point = 2e-9 if self.blocks[0].rows.are_few_logistic_trials else 1e-8
        node = 1e-4 + per_point * self.points * len(data.y)
        self.effort = Effort(
            node,
            batch=1024,
            costly_values=True,
            node_values=int(node / costs.VALUE),
            draw_nodes=int(np.clip(2 * costs.BRIEF / node, *costs.DRAW_NODES)),
        )

    def _rows_of(self, inner: Ints) -> InnerRows:
        rows, starts = _children(self.rows, inner)
        block = self.model.coefficients
        x = block.x.take(rows, axis=1)
        return InnerRows(x, block.offset[rows], self.data.outcomes.take(rows), starts)

    def _blocks(self, outer: Ints) -> list[Members]:
        """These outer groups, in runs whose arrays stay in the cache."""
        mean_members = len(self.owners) / self.members.shape[0]
        blocks = []
        for part in chunks(len(outer), 4 * CHUNK / (self.points * mean_members)):
            inner, starts = _children(self.members, outer[part])
            entries = np.ones(len(inner)), np.arange(len(inner)), starts
            sums = sparse.csr_array(entries, shape=(len(starts) - 1, len(inner)))
            blocks.append(Members(self._rows_of(inner), sums))
        return blocks

    def _lattice(self, node: Population, fineness: float) -> Lattice:
        terms = self.model.terms
        outer_sd, inner_sd = (
            float(term.root(terms.values(term, node.theta))[0, 0, 0])
            for term in map(terms.of_factor, (self.outer, self.inner))
        )
        block = self.model.coefficients
        farthest_eta = np.abs(node.gamma[0] @ block.x + block.offset).max()
        sharpness = self.sharpness._replace(span=self.sharpness.span + farthest_eta)
        return Lattice.of(node.gamma[0], outer_sd, inner_sd, sharpness, fineness * self.fineness)

    def _at_each(
        self, population: Population, task: Callable[[Lattice], Floats], fineness: float = 1.0
    ) -> Floats:
        """(K, ...)"""

        def of_batch(nodes: slice) -> list[Floats]:
            return [
                task(self._lattice(population.take(slice(k, k + 1)), fineness))
                for k in range(nodes.start, nodes.stop)
            ]

        parts = batches(population.nodes, self.effort.node, costs.BRIEF / self.effort.node)
        return np.concatenate(each(of_batch, parts))

    def log_likelihood(self, population: Population) -> Floats:
        logs = self._at_each(population, lambda lattice: lattice.outer_posterior(self.blocks)[1])
        return np.asarray(logs.sum(axis=1))

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        """An inner group's is given the others in its outer group."""
        inner, homes = self._split(groups)
        outer, places = rank_integers(homes)
        blocks = self._blocks(outer)
        is_inner = groups % 2 == self.inner
        rows = self._rows_of(inner[is_inner])

        def of_node(lattice: Lattice) -> Floats:
            masses, logs = (values[places] for values in lattice.outer_posterior(blocks))
            _, of_outer, log_factors = lattice.integrated(rows)
            logs[is_inner] = log_factors - np.log((masses[is_inner] / of_outer).sum(axis=1))
            return np.asarray(logs)

        return self._at_each(population, of_node)

    def _split(self, codes: Ints) -> tuple[Ints, Ints]:
        """Each effect's group; and the outer group that it is or lies in, which for a new inner one is new."""
        groups = codes // 2
        is_inner = codes % 2 == self.inner
        homes = groups.copy()
        homes[is_inner] = np.where(groups < 0, -1, self.owners.take(groups, mode="clip"))[is_inner]
        return groups, homes

    def _summaries(
        self, population: Population, wanted: Sequence[_Effects], *, rough: bool = False
    ) -> list[Floats]:
        """(K, M, SCORES + 1) for each: the knots, and then the shrinkage."""
        homes = rank_integers(np.concatenate([effects.outer.clip(-1) for effects in wanted]))[0]
        blocks = self._blocks(homes)
        tasks = []
        kinds = []
        count = 0
        for outer, inner, with_outer in wanted:
            keys = [codes.clip(-1) for codes in (outer, inner) if codes is not None]
            examples, kind = distinct(keys) if len(outer) else (outer, outer)
            kinds.append(count + kind)
            count += len(examples)
            if len(outer):
                rows = None if inner is None else self._rows_of(inner[examples])
                tasks.append((np.searchsorted(homes, keys[0][examples]), rows, with_outer))

        def of_node(lattice: Lattice) -> Floats:
            masses = lattice.outer_posterior(blocks)[0]
            summaries = []
            for places, rows, with_outer in tasks:
                if rows is None:
                    marginals = lattice.outer_marginals(masses[places])
                else:
                    marginals = lattice.inner_marginals(rows, masses[places], with_outer=with_outer)
                knots = marginals.normal_knots() if rough else marginals.knots()
                summaries.append(np.column_stack([knots, marginals.shrinkage]))
            return np.vstack(summaries)

        summaries = self._at_each(population, of_node, 1.0 if rough else _FOR_QUANTILES)
        return [summaries[:, kind] for kind in kinds]

    def _of_sums(self, population: Population, sums: Linear, *, rough: bool) -> Floats:
        """(K, M, SCORES + 1): the knots of the sums' effects, and the shrinkage of the innermost."""
        found = np.zeros((population.nodes, len(sums), len(SCORES) + 1))
        found[..., :-1] = 1e-12 * SCORES  # The knots must rise, even in a sum that has no effect.
        has_outer = sums.z[self.outer][0] != 0
        has_inner = sums.z[self.inner][0] != 0
        if not (has_outer | has_inner).any():
            return found
        outer = sums.codes[self.outer]
        inner, homes = self._split(2 * sums.codes[self.inner] + self.inner)
        together = has_outer & has_inner
        assert ((inner < 0) | (homes == outer))[together].all(), "a group has left its outer one"
        only_outer = has_outer & ~has_inner
        only_inner = has_inner & ~has_outer
        wanted = [
            _Effects(outer[together], inner[together]),
            _Effects(outer[only_outer], None),
            _Effects(homes[only_inner], inner[only_inner], with_outer=False),
        ]
        summaries = self._summaries(population, wanted, rough=rough)
        for places, summary in zip((together, only_outer, only_inner), summaries, strict=True):
            found[:, places] = summary
        return found

    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        return self._answers(population, asks, rough=False)

    def rough_answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        return self._answers(population, asks, rough=True)

    @np.errstate(all="ignore")
    def _answers(self, population: Population, asks: Sequence[Ask], *, rough: bool) -> list[Answer]:
        sums = Linear.concatenate([ask.linear for ask in asks])
        ends = np.cumsum([len(ask.linear) for ask in asks])
        by_ask = np.split(self._of_sums(population, sums, rough=rough), ends[:-1], axis=1)
        answers = []
        for ask, summaries in zip(asks, by_ask, strict=True):
            etas = summaries[..., :-1].transpose(2, 0, 1) + self.fixed(population, ask)
            knots = self.model.from_eta(ask, population.theta, etas).transpose(1, 2, 0)
            link = self.model.link(ask)
            conditional = Skewed(np.ascontiguousarray(knots), link)
            shrinkage = summaries[..., -1].clip(0, 1)
            bounds = self.model.moment_bounds(ask)
            answers.append(Answer(conditional, shrinkage, bounds, wild=link == LOG))
        return answers

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        codes, homes = self._split(groups)
        is_inner = groups % 2 == self.inner
        outer, places = rank_integers(homes)
        blocks = self._blocks(outer)
        rows = self._rows_of(codes[is_inner])
        columns = np.where(is_inner, len(outer) + is_inner.cumsum() - 1, places)
        starts = run_starts(np.hstack([population.gamma, population.theta]))
        # A long run of draws at one node is cut, since each draw holds every outer group's masses.
        most = max(1, int(32 * CHUNK / (self.points * len(outer))))
        spans = list(pairwise(np.union1d(starts, np.arange(0, population.nodes, most))))

        def of_node(task: tuple[tuple[int, int], np.random.Generator]) -> Floats:
            (start, stop), stream = task
            lattice = self._lattice(population.take(slice(start, start + 1)), _FOR_QUANTILES)
            masses = lattice.outer_posterior(blocks)[0]
            return lattice.draw(rows, masses, places[is_inner], stop - start, stream)[:, columns]

        tasks = list(zip(spans, rng.spawn(len(spans)), strict=True))
        return Drawn(np.vstack(each(of_node, tasks))[None])

    def centres(self, population: Population) -> tuple[Floats, float]:
        groups = np.arange(len(self.owners))
        wanted = [_Effects(np.arange(self.members.shape[0]), None), _Effects(self.owners, groups)]
        (of_outer,), (of_totals,) = self._summaries(population, wanted)
        outer_means = of_outer[:, :-1] @ WEIGHTS
        effects = np.zeros((len(groups), 2))
        effects[: len(outer_means), self.outer] = outer_means
        effects[:, self.inner] = of_totals[:, :-1] @ WEIGHTS - outer_means[self.owners]
        informed = (1 - of_outer[:, -1]).sum() + (1 - of_totals[:, -1]).sum()
        return effects.ravel(), float(informed)


def _sharpness(model: Glmm, inner: int, members: int) -> Sharpness:
    likelihood = model.likelihood
    events, size = totals(model.measured, inner)
    estimates = likelihood.rough(events, size)[size > 0]
    return Sharpness(model.most_information(inner), members, float(np.abs(estimates).max()))


def _children(members: sparse.csr_array, parents: Ints) -> tuple[Ints, Ints]:
    """These parents' children, and where each one's start. A negative parent has none."""
    firsts = members.indptr[parents.clip(0)]
    counts = (members.indptr[parents.clip(0) + 1] - firsts) * (parents >= 0)
    return members.indices[runs(firsts, counts)].astype(np.int64), np.append(0, counts.cumsum())
