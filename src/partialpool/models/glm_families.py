"""The binomial and Poisson families: their other poolings, their words and their notes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy import sparse
from scipy.special import kl_div

from partialpool.arrays import Bools, Floats, Index, Ints
from partialpool.data.reduced import Linear, Reduced
from partialpool.models import inner
from partialpool.models.base import Ask, Family, Layers, Model, Term
from partialpool.models.counts import (
    Counted,
    CountsUnpooled,
    count_notes,
    observation_layer,
    ratio,
    repeat_statistic,
    totals,
)
from partialpool.models.covariance import Centring
from partialpool.models.effects import few_groups_notes, predictor_text
from partialpool.models.glm import Glm
from partialpool.models.joint_parts import JointParts
from partialpool.models.rough_fit import own_estimates
from partialpool.models.space import Parameter
from partialpool.spec.priors import Priors, default, known

_FLAT = 100.0  # an SD that stands for a flat prior, over the term's spread


class _Family(Glm, Family):
    def _shared(self, f: int) -> Bools:
        """The fixed columns that are no part of a group's own terms."""
        factor = self.data.factors[f]
        terms = range(len(factor.effects.columns))
        return np.array(
            [not any(factor.includes(t, c) for t in terms) for c in self.data.design.fixed], bool
        )

    def _by_totals(self, f: int) -> bool:
        own = [term.quantity for term in self.terms if term.factor == f]
        return own == ["response"] and not self._shared(f).any() and not self.data.offset.any()

    def _alone(self, f: int) -> Reduced:
        """With one factor, whose terms form one block, so that all its slopes are centred."""
        data, factor = self.data, self.data.factors[f]
        effects = replace(factor.effects, blocks=(slice(0, len(factor.effects.columns)),))
        return replace(
            data,
            linear=Linear(data.linear.x, (data.linear.z[f],), (data.linear.codes[f],)),
            factors=(replace(factor, effects=effects, enclosing=()),),
        )

    def raw(self, term: Term, theta: Floats) -> Floats:
        """From the maximum likelihood of all the group's own terms, given the shared slopes."""
        data, f, bounded = self.data, term.factor, self.counted.bounded
        events, size = totals(data, f)
        if self._by_totals(f):
            return ratio(events, size)
        beta = self.coefficients.report(self.unpack(theta)[0])[:, 0]
        centring, ask = Centring.of(self._alone(f), 0), self.ask(term).linear
        z, wanted = (
            centring.apply(z) / centring.spreads[:, None] for z in (data.linear.z[f], ask.z[f])
        )
        offset = data.offset + beta @ data.linear.x
        value = beta @ ask.x + own_estimates(
            z, offset, data.y, data.size, data.linear.codes[f], bounded, wanted
        )
        if term.quantity != "response":
            return np.where(np.isfinite(value), value, np.nan)
        one_sided = ~self.counted.interior(events, size)
        return np.where(one_sided, ratio(events, size), self.counted.link.value(value))

    def unpooled(self, factor: int) -> Model:
        if self._by_totals(factor):
            (term,) = (term for term in self.terms if term.factor == factor)
            return CountsUnpooled(
                self.request, self.data, self.counted, term, *totals(self.data, factor)
            )
        return _Unpooled(self, factor)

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
        return Layers((words, symbols), groups, remarks)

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


class _Unpooled(_Family):
    """A factor's own terms under independent priors, beside the shared slopes.

    One more row in each group carries the intercept's prior: 1 of 2 is Beta(1, 1), and half an
    event in no exposure is Gamma(1/2, 0).
    """

    def __init__(self, full: _Family, f: int) -> None:
        self.counted, self.full, self.f = full.counted, full, f
        data, block = full._alone(f), full.coefficients
        self.shared = shared = full._shared(f)
        # The groups' own terms take over the other columns, and with them a far origin's share.
        self.share = np.linalg.lstsq(data.linear.x[~shared].T, data.linear.x[shared].T)[0].T
        terms = [term for term in full.terms if term.factor == f]
        rows = [full.data.linear, *(full.ask(t).linear for t in terms if t.quantity == "response")]
        linear = self._own(Linear.concatenate(rows))
        events, size = (1.0, 2.0) if self.counted.bounded else (0.5, 1e-12 * data.size.mean())

        def padded(values: Floats, value: float) -> Floats:
            return np.append(values, np.full(len(linear) - len(values), value))

        own = replace(
            data,
            design=replace(data.design, fixed=tuple(compress(data.design.fixed, shared))),
            linear=linear,
            y=padded(data.y, events),
            size=padded(data.size, size),
            variables={v: padded(values, values[0]) for v, values in data.variables.items()},
            offset=padded(data.offset, 0),
            count=padded(data.count, 0),
            one=padded(data.one, 1),
        )
        names = {column.name for column in own.design.fixed}
        priors = {name: prior for name, prior in block.given_priors().items() if name in names}
        for scale, spread in zip(full.scales[f], Centring.of(data, 0).spreads, strict=True):
            priors[scale.parameters[0].name] = default("known", _FLAT / spread)
        given = Priors().replacing(priors | {"cor": default("known", 0)})
        request = replace(full.request, priors=given, method="bayes", effects_df=None)
        super().__init__(request, own, block.defaults.take(shared[block.basis.free]))

    def _own(self, linear: Linear) -> Linear:
        x = linear.x[self.shared] - self.share @ linear.x[~self.shared]
        return Linear(x, (linear.z[self.f],), (linear.codes[self.f],))

    def ask(self, term: Term, groups: Index = slice(None)) -> Ask:
        full = self.full.ask(replace(term, factor=self.f), groups)
        return Ask(self._own(full.linear), term.quantity, 0)

    def joint_parts(self) -> JointParts:
        return JointParts(self, self.coefficients, self.effect_blocks(), self.counted.link)

    def check(self, scales: Sequence[Sequence[Parameter]]) -> None:
        """The full model has passed, and these priors are its own."""

    @property
    def reported(self) -> list[Parameter]:
        return self.coefficients.parameters

    def report(self, theta: Floats) -> Floats:
        return self.coefficients.report(self.unpack(theta)[0])
