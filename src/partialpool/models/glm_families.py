"""The binomial and Poisson families: their other poolings, their words and their notes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import kl_div

from partialpool.arrays import Floats, Ints, sum_by
from partialpool.data.reduced import Linear
from partialpool.models import inner
from partialpool.models.base import Family, Layers, Model, Term
from partialpool.models.count_effect import Grouped
from partialpool.models.counts import (
    Counted,
    CountsUnpooled,
    count_notes,
    observation_layer,
    ratio,
    repeat_statistic,
    success_remarks,
    totals,
)
from partialpool.models.effects import few_groups_notes, predictor_text
from partialpool.models.glm import Glm
from partialpool.models.space import Parameter
from partialpool.spec.priors import Priors, known

_FLAT = 100.0  # an SD that stands for a flat prior, over the term's spread


class _Family(Glm, Family):
    def _shared(self, term: Term) -> list[int]:
        """The fixed columns that are no part of a group's own value."""
        factor = self.data.factors[term.factor]
        return [
            i for i, c in enumerate(self.data.design.fixed) if not factor.includes(term.column, c)
        ]

    def _by_totals(self, term: Term) -> bool:
        alone = len(self.data.factors[term.factor].effects.columns) == 1
        return (
            alone
            and term.quantity == "response"
            and not self._shared(term)
            and not self.data.offset.any()
        )

    def raw(self, term: Term, theta: Floats) -> Floats:
        """The group's own maximum likelihood, with the shared slopes at their estimates."""
        data, f = self.data, term.factor
        if self._by_totals(term):
            return ratio(*totals(data, f))
        shared, z = self._shared(term), data.linear.z[f][term.column]
        beta = self.coefficients.report(self.unpack(theta)[0])[shared, 0]
        offset = data.offset + np.einsum("p,pr->r", beta, data.linear.x[shared])
        codes, count = data.linear.codes[f], len(data.factors[f])
        groups = Grouped.of(
            data.linear.x[:0], offset, data.y, data.size, z, codes, count, self.counted.bounded
        )
        found = np.empty((2, count))
        inner.modes(
            groups.at(np.zeros((1, 0)), 1.0),
            1e-10 * self.centrings[f].spreads[term.column] ** 2,
            found,
        )
        # Where the counts push the effect one way only, the maximum is at infinity.
        spare = data.size - data.y if self.counted.bounded else data.size
        up, down = (sum_by(codes, data.y * (side > 0) + spare * (side < 0)) > 0 for side in (z, -z))
        value = np.where(up, np.where(down, found[0], np.inf), np.where(down, -np.inf, np.nan))
        if term.quantity == "response":
            return self.counted.link.value(value)
        return np.where(np.isfinite(value), value, np.nan)

    def unpooled(self, factor: int) -> list[Model]:
        return [
            CountsUnpooled(self.request, self.data, self.counted, term, *totals(self.data, factor))
            if self._by_totals(term)
            else _Unpooled(self, term, self._shared(term))
            for term in self.terms
            if term.factor == factor
        ]

    def complete(self) -> Model:
        priors = self.coefficients.given_priors()
        priors |= {s.parameters[0].name: known(0) for scales in self.scales for s in scales}
        priors |= {p.name: known(0) for p in self.space.parameters if p.group == "cor"}
        request = replace(self.request, priors=Priors().replacing(priors), method="bayes")
        return type(self)(request, self.data)

    def layers(self) -> Layers:
        link, value = self.counted.link.name, self.counted.term
        words, symbols = observation_layer(self.data, self.counted, value)
        groups, remarks = self.effect_layers()
        remarks.append(f"Coefficients and SDs are on the {link} scale.")
        symbols += f", {link}({value}) = {predictor_text(self.data)}"
        return Layers((words, symbols), groups, [*remarks, *success_remarks(self.data)])

    def notes(self, theta: Floats) -> list[str]:
        few = few_groups_notes(self.data, self.scales, self.request.method)
        return [*few, *count_notes(self.data, self.counted, self.coefficients)]

    def score_limit(self, theta: Floats, term: Term, groups: Ints) -> Floats | float:
        """The deviance residual of each total, which allows for the skew of a few counts."""
        if term.quantity != "response":
            return math.inf
        own = self.grouped.take(groups)
        eta = own.at(self.unpack(theta)[0], 1.0).eta
        rows = np.arange(len(own.size))
        members = sparse.csr_array((own.size, rows, own.starts), (len(own), len(rows)))
        expected = np.asarray(members @ self.counted.link.value(eta).T).T
        size = np.asarray(members @ np.ones(len(rows)))
        deviance = kl_div(own.pull, expected)
        if self.counted.bounded:
            deviance += kl_div(size - own.pull, np.maximum(size - expected, 0))
        return np.asarray(np.sqrt(2 * np.maximum(deviance, 0)))

    def extra_variation(self, theta: Floats) -> tuple[float, float, str]:
        nested = "/".join([*(factor.name for factor in self.data.factors[-1:]), "id"])
        return *self._pearson(theta), f"Give each row an id and its own effect: (1 | {nested})."

    def _pearson(self, theta: Floats) -> tuple[float, float]:
        """About the fitted means; with several effects, only among rows that were merged."""
        data, block = self.data, self.coefficients
        if self.obstacle:
            return repeat_statistic(data, self.counted)
        gamma, roots, _ = self.unpack(theta)
        eta, fitted = np.einsum("p,pr->r", gamma[0], block.x) + block.offset, float(block.width)
        if not self.pinned:
            found, precision = (
                np.empty((2, len(self.grouped))),
                max(float(roots[0][0, 0, 0]), 1e-12) ** -2,
            )
            inner.modes(self.grouped.at(gamma, 1.0), precision, found)
            eta += found[0, data.linear.codes[0]] * data.linear.z[0][0]
            fitted += float((1 - precision / found[1]).sum())
        mean = self.counted.link.value(eta)
        unit = mean * (1 - mean * self.counted.bounded)
        # Rows that expect almost nothing, and single trials, make the statistic unreliable.
        used = (data.size * unit > 0.5 * data.count) & (
            data.size > self.counted.bounded * data.count
        )
        excess = data.squares - 2 * mean * data.y + mean**2 * data.size
        rows = float(data.count[used].sum())
        return float((excess[used] / unit[used]).sum()), rows - fitted * rows / data.rows


class Binomial(_Family):
    counted = Counted(bounded=True)


class Poisson(_Family):
    counted = Counted(bounded=False)


class _Unpooled(Glm):
    """One term's own values under independent priors, beside the shared slopes.

    One more row in each group carries the prior: 1 of 2 is Beta(1, 1), and half an event in no
    exposure is Gamma(1/2, 0).
    """

    def __init__(self, full: Glm, term: Term, shared: list[int]) -> None:
        self.counted, data = full.counted, full.data
        factor = data.factors[term.factor]
        effects = replace(
            factor.effects, columns=(factor.effects.columns[term.column],), blocks=(slice(0, 1),)
        )
        added = len(factor) * (term.quantity == "response")
        events, size = (1.0, 2.0) if self.counted.bounded else (0.5, 1e-12 * data.size.mean())

        def padded(values: Floats, value: float) -> Floats:
            return np.concatenate([values, np.full((*values.shape[:-1], added), value)], axis=-1)

        z = padded(data.linear.z[term.factor][term.column : term.column + 1], 1)
        codes = np.append(data.linear.codes[term.factor], np.arange(added))
        own = replace(
            data,
            design=replace(data.design, fixed=tuple(data.design.fixed[i] for i in shared)),
            linear=Linear(padded(data.linear.x[shared], 0), (z,), (codes,)),
            y=padded(data.y, events),
            size=padded(data.size, size),
            offset=padded(data.offset, 0),
            count=padded(data.count, 0),
            one=padded(data.one, 1),
            factors=(replace(factor, effects=effects, enclosing=()),),
        )
        names = {column.name for column in own.design.fixed}
        priors = {
            name: prior for name, prior in full.coefficients.given_priors().items() if name in names
        }
        priors["sd"] = known(_FLAT / full.centrings[term.factor].spreads[term.column])
        request = replace(
            full.request, priors=Priors().replacing(priors), method="bayes", effects_df=None
        )
        super().__init__(request, own)
        self.terms = [replace(term, factor=0, column=0)]

    def check(self, scales: Sequence[Sequence[Parameter]]) -> None:
        """The full model has passed, and these priors are its own."""

    @property
    def reported(self) -> list[Parameter]:
        return self.coefficients.parameters

    def report(self, theta: Floats) -> Floats:
        return self.coefficients.report(self.unpack(theta)[0])
