"""Data sets drawn from a model with known parameters, on a given design."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.compress import Rows, as_rows
from partialpool.data.design import monomials
from partialpool.data.new_rows import coded
from partialpool.data.read.source import collect, open_source, whole_table
from partialpool.data.reduce import assemble
from partialpool.data.reduced import Linear, Reduced
from partialpool.data.table import Coding, Table, prepare, wanted_columns
from partialpool.engines.choose import build, joint_parts
from partialpool.errors import InputError, listing, quoted
from partialpool.model.base import Ask
from partialpool.model.joint_parts import JointParts
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.spec.options import Reading
from partialpool.spec.priors import Priors, known
from partialpool.spec.syntax import Name, columns_of, show


@dataclass(frozen=True)
class Simulator:
    request: Request
    design: pl.DataFrame
    table: Table
    rows: Rows
    linear: Linear
    parts: JointParts
    pandas: bool

    @classmethod
    def of(
        cls, request: Request, design: Any, truth: Mapping[str, float], units: Coding | None
    ) -> "Simulator":
        """`units` are those of the fit that the truth came from."""
        formula, name = request.formula, show(request.formula.response)
        if not isinstance(formula.response, Name) or (
            formula.size and name in columns_of(formula.size)
        ):
            raise InputError(
                f"To simulate, the response must be a plain column, as in 'y ~ ...' or 'k | trials(n) ~ ...'; not {quoted(name)}."
            )
        frame, origin = whole_table(
            design, wanted_columns(formula, response=False), request.reading
        )
        # Any response will do to lay out the design. Counts of zero are possible in any row.
        filler = np.arange(len(frame)) ** 0.5 * (not request.likelihood.counts)
        source = open_source(
            frame.with_columns(pl.Series(name, filler)), wanted_columns(formula), Reading()
        )
        text = frozenset(source.columns if origin.text else ())
        source = replace(source, origin=replace(origin, pandas=False, text=text))
        table = prepare(source, formula, request.likelihood, units=units)
        if table.left_out:
            raise InputError(
                f"The design has missing values in {listing(table.missing)}. Fill them in."
            )
        rows = as_rows(collect(table.frame), table, monomials(formula, table.coding))
        data = assemble(request, table, rows)
        given = Priors.parse(truth)
        if unknown := [
            key for key, prior in given.given.items() if prior is None or prior.known is None
        ]:
            raise InputError(f"The truth of {listing(unknown)} must be a number.")
        correlated = any(
            block.stop - block.start > 1
            for factor in data.factors
            for block in factor.effects.blocks
        )
        given = Priors({**({"cor": known(0)} if correlated else {}), **given.given})
        model = build(replace(request, priors=given, method="bayes"), data)
        if missing := [p.name for p in model.parameters if p.free]:
            raise InputError(f"The truth needs a number for {listing(missing)}.")
        linear = coded(data, table, rows).linear
        return cls(
            request,
            frame,
            replace(table, frame=nw.from_native(pl.DataFrame())),
            rows,
            linear,
            joint_parts(model),
            origin.pandas,
        )

    def draw(self, rng: np.random.Generator) -> tuple[Floats, list[Floats]]:
        """A response, and each term's true own values."""
        parts, model = self.parts, self.parts.model
        theta, effects = model.space.values(np.zeros((1, 0))), []
        for block, root in zip(parts.blocks, parts.roots(theta), strict=True):
            means = parts.fixed(theta, model.data.own_values(block.factor, 0, slice(None), {}))
            effects.append(block.draw(root, means, model.request.effects_df, rng))

        def value(ask: Ask) -> Floats:
            own = [
                drawn[:, ask.linear.codes[block.factor]]
                for block, drawn in zip(parts.blocks, effects, strict=True)
            ]
            return np.asarray(parts.value(theta, ask, own, rng)[0])

        mean, sigma = value(Ask(self.linear, "response")), value(Ask(self.linear, "sigma"))
        y = self.request.likelihood.sample(mean, self.linear.size / sigma**2, rng)
        return y, [value(model.ask(term)) for term in model.terms]

    def reduced(self, y: Floats) -> Reduced:
        return assemble(self.request, self.table, replace(self.rows, y=y))

    def data_set(self, seed: int) -> pl.DataFrame:
        y = pl.Series(
            show(self.request.formula.response), self.draw(np.random.default_rng(seed))[0]
        )
        return self.design.with_columns(
            y if not self.request.likelihood.counts else y.cast(pl.Int64)
        )
