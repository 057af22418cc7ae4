"""Data sets drawn from a model with known parameters, on a given design."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.analysis.question.each_row import summarise_rows
from partialpool.data.columns.cells import with_numbers
from partialpool.data.columns.responses import censoring
from partialpool.data.columns.table import Coding, Table, prepare, wanted_columns
from partialpool.data.design import monomials
from partialpool.data.read.source import collect, open_source, whole_table
from partialpool.data.reduce.compress import Rows, as_rows
from partialpool.data.reduce.fitted_rows import assemble
from partialpool.data.reduce.new_rows import coded
from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.base import Engine
from partialpool.engines.choose import first_engine, joint_parts
from partialpool.engines.joint_parts import JointParts
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.result import Result
from partialpool.likelihoods.base import Likelihood
from partialpool.likelihoods.ordinal import levels_named
from partialpool.likelihoods.outcomes import RIGHT
from partialpool.model.build import build_model
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints
from partialpool.request import Request
from partialpool.spec.formula import Formula
from partialpool.spec.functions import Category
from partialpool.spec.options import Reading
from partialpool.spec.priors import Priors, known
from partialpool.spec.syntax import Name, columns_of, show
from partialpool.terms.smooth import Smooth


def _filler(likelihood: Likelihood, units: Coding | None, count: int) -> pl.Series:
    """Any response will do to lay out the design. Counts of zero are possible in any row."""
    if likelihood.ordered and units:
        return pl.Series(units.levels).gather(np.arange(count) % len(units.levels))
    values = likelihood.link.value(np.sin(np.arange(count) ** 2.0))
    return pl.Series(0 * values if likelihood.counts else values)


def _limits(design: pl.DataFrame, formula: Formula) -> tuple[Floats, Floats] | None:
    """A row that the design marks as censored has its response there as its limit."""
    if formula.censored is None:
        return None
    name = show(formula.response)
    marks = show(formula.censored)
    if not isinstance(formula.censored, Name) or formula.ordered:
        raise InputError(
            f"To simulate, cens() must hold a plain column of marks; not {quoted(marks)}."
        )
    if marks not in design.columns:
        return None
    sides = (
        nw.from_native(design)
        .select(censoring(nw.col(marks).cast(nw.String)).alias("s"))["s"]
        .to_numpy()
    )
    limits = design.get_column(name, default=pl.Series([None] * len(design))).cast(
        pl.Float64, strict=False
    )
    wrong = np.flatnonzero((np.abs(sides) > 1) | ((sides != 0) & limits.is_null().to_numpy()))
    if len(wrong):
        raise InputError(
            f"In row {wrong[0] + 1:,} of the design, {quoted(marks)} must be 0, or else 1 or -1 with a limit in {quoted(name)}."
        )
    return limits.fill_null(0).to_numpy(), sides


def fitted_splines(result: Result) -> Floats | None:
    """The posterior means of the splines' coefficients."""
    linear = result.engine.data.linear
    count = len(result.engine.data.design.penalised)
    if not count:
        return None
    rows = linear.take(np.zeros(count, np.int64))
    rows = Linear(0 * rows.x, tuple(0 * z for z in rows.z), rows.codes, penalised=np.eye(count))
    return np.asarray(summarise_rows(result, Ask(rows), (0.5,))[0])


@dataclass(frozen=True)
class Simulator:
    request: Request
    design: pl.DataFrame
    table: Table
    rows: Rows
    linear: Linear
    engine: Engine
    parts: JointParts | None  # without them, the engine draws new groups itself
    penalised: Floats | None  # the splines' coefficients, if they are not to be drawn
    pandas: bool
    limits: tuple[Floats, Floats] | None  # where rows may be censored, and on which side

    @classmethod
    def of(
        cls,
        request: Request,
        design: Any,
        truth: Mapping[str, float],
        units: Coding | None,
        penalised: Floats | None = None,
    ) -> "Simulator":
        """`units` and `penalised` are those of the fit that the truth came from."""
        formula = request.formula
        name = show(request.formula.response)
        if not isinstance(formula.response, Name) or (
            formula.size and name in columns_of(formula.size)
        ):
            raise InputError(
                f"To simulate, the response must be a plain column, as in 'y ~ ...' or 'k | trials(n) ~ ...'; not {quoted(name)}."
            )
        frame, origin = whole_table(
            design, wanted_columns(formula, response=False), request.reading
        )
        limits = _limits(frame, formula)
        uncensored = replace(formula, censored=None)
        if request.likelihood.ordered and not (units and units.levels):
            levels = levels_named(truth) or formula.categories.get(name, Category(name)).first
            if len(levels) < 2:
                raise InputError(
                    "The truth needs a number for each threshold, such as 'threshold[1|2]'."
                )
            units = replace(units or Coding({}), levels=levels)
        filler = _filler(request.likelihood, units, len(frame)).alias(name)
        source = open_source(frame.with_columns(filler), wanted_columns(uncensored), Reading())
        text = frozenset(source.columns if origin.text else ())
        source = replace(source, origin=replace(origin, pandas=False, text=text))
        table = prepare(source, uncensored, request.likelihood, units=units)
        if table.left_out:
            raise InputError(
                f"The design has missing values in {listing(table.missing)}. Fill them in."
            )
        if table.rows < len(frame):
            raise InputError("The design has weights of zero. Leave those rows out.")
        rows = as_rows(collect(table.frame), table, monomials(formula, table.coding))
        given = Priors.parse(truth)
        data = assemble(replace(request, priors=given), table, rows)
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
        model = build_model(replace(request, priors=given, method="bayes"), data)
        parts = joint_parts(model) if model.can_sample else None
        engine = parts.engine if parts else first_engine(model)
        if missing := [p.name for p in engine.parameters if p.free]:
            raise InputError(f"The truth needs a number for {listing(missing)}.")
        if penalised is not None and len(penalised) != len(data.design.penalised):
            raise InputError(
                "The design's splines differ from the fit's. Use its formula, and all levels of by=."
            )
        return cls(
            request,
            with_numbers(frame, origin, table.coding.readers, table.labels),
            replace(table, frame=nw.from_native(pl.DataFrame())),
            rows,
            coded(data, table, rows).linear,
            engine,
            parts,
            penalised,
            origin.pandas,
            limits,
        )

    def draw(self, rng: np.random.Generator) -> tuple[Floats, list[Floats]]:
        """A response, and each term's true own values."""
        engine = self.engine
        model = self.engine.model
        theta = engine.space.values(np.zeros((1, 0)))
        asks = [Ask(self.linear), *map(model.ask, model.group_values)]
        asks = [replace(ask, linear=ask.linear.in_new_groups()) for ask in asks]
        if not self.parts:
            eta, *values = engine.draw(theta, asks, rng)
            own = engine.own_at(theta, self.linear)
            y = engine.likelihood.sample(rng, np.asarray(self.linear.size), eta, *own)
            return y[0], [of_groups[0] for of_groups in values]
        splines = self.penalised
        blocks = self.parts.blocks
        if splines is None:
            sds = model.terms.spline_sds(engine.of_model(theta))[0]
            splines = sds * rng.standard_normal(len(sds))

        def fitted(block: int, levels: Ints) -> Floats:
            """Every group is new, so only a spline has levels that were fitted."""
            term = blocks[block].term
            return (
                splines[term.columns][None, None, levels]
                if isinstance(term, Smooth)
                else np.zeros(0)
            )

        asks[0] = replace(asks[0], quantity="observation")
        y, *values = self.parts.draw(theta, asks, rng, fitted)
        return y[0], [of_groups[0] for of_groups in values]

    def _censored(self, y: Floats) -> tuple[Floats, Floats]:
        """The response as it would be recorded, and its marks."""
        if self.limits is None:
            return y, np.zeros(len(y))
        limit, side = self.limits
        marks = side * np.where(side == RIGHT, y > limit, y <= limit)
        return np.where(marks, limit, y), marks

    def reduced(self, y: Floats) -> Reduced:
        y, marks = self._censored(y)
        rows = replace(self.rows, y=y, censored=marks if marks.any() else None)
        return assemble(self.request, replace(self.table, censored=bool(marks.any())), rows)

    def data_set(self, seed: int) -> pl.DataFrame:
        formula = self.request.formula
        likelihood = self.table.likelihood
        levels = self.table.coding.levels
        y, marks = self._censored(self.draw(np.random.default_rng(seed))[0])
        column = pl.Series(y).cast(pl.Int64 if likelihood.counts else pl.Float64)
        if levels:
            as_integers = pl.Series(levels).cast(pl.Int64, strict=False)
            labels = (
                pl.Series(levels, dtype=pl.Enum(levels)) if as_integers.has_nulls() else as_integers
            )
            column = labels.gather(column)
        added = (
            [pl.Series(show(formula.censored), marks).cast(pl.Int64)] if formula.censored else []
        )
        return self.design.with_columns(column.alias(show(formula.response)), *added)
