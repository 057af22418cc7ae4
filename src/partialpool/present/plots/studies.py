"""The forest plot of a meta-analysis, as a journal prints it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.answers.heterogeneity import heterogeneity, study_weights
from partialpool.analysis.answers.overview import population_and_new, term_table
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Ints
from partialpool.present.plots.groups import axis_names
from partialpool.present.plots.style import (
    ACCENT,
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    figure_of,
    label,
    legend,
    plain_log,
)
from partialpool.present.text import number


@dataclass(frozen=True)
class _Line:
    """One line of a forest plot. Only a heading has no ends."""

    name: str
    kind: str = "heading"
    ends: tuple[float, ...] = ()  # the lower end, the estimate and the upper end
    weight: float | None = None
    pooled: tuple[float, ...] = ()


def _subgroups(result: Result, term: GroupValue, by: str | None) -> list[tuple[str, Ints]]:
    data = result.engine.data
    factor = data.factors[term.factor]
    if by is None:
        return [("", np.arange(len(factor)))]
    known: dict[str, tuple[pl.Series, Floats | Ints]] = {
        data.factors[f].name: (data.factors[f].labels, data.linear.codes[f])
        for f in factor.enclosing
    }
    known |= {
        name: (data.design.levels[name], data.variables[v])
        for v, name in data.design.coding.categorical.items()
        if v in factor.constant
    }
    if by not in known:
        raise InputError(
            f"Subgroups need {quoted(by)} in the formula, as a category of whole studies: '... ~ factor({by}) + (1 | {factor.name})'."
        )
    labels, codes = known[by]
    return [
        (f"{by}: {name}", np.flatnonzero(codes[factor.example] == i))
        for i, name in enumerate(labels)
    ]


def _lines(
    result: Result, term: GroupValue, level: float, by: str | None, order: str
) -> list[_Line]:
    engine = result.engine
    lines = []
    alone, pooled = (term_table(result, term, level, pooling) for pooling in ("none", "partial"))
    ends, shrunk = (
        table.select("lower", "estimate", "upper").to_numpy() for table in (alone, pooled)
    )
    weights = study_weights(result, term.factor)
    names = alone["group"]
    first_rows = np.unique(engine.data.linear.codes[term.factor], return_index=True)[1]
    places = {"estimate": ends[:, 1], "data": first_rows, "label": np.arange(len(ends))}[order]

    def summaries(name: str, groups: Ints | None) -> list[_Line]:
        centre, new = population_and_new(result, term, level, groups)
        total = _Line(
            name,
            "mean",
            tuple(centre[2:]),
            float(np.nansum(weights if groups is None else weights[groups])),
        )
        return [total, _Line("a new study", "new", tuple(new[2:]))]

    for heading, groups in _subgroups(result, term, by):
        ordered = groups[np.argsort(places[groups], kind="stable")].tolist()
        studies = [
            _Line(names[j], "study", tuple(ends[j]), weights[j], tuple(shrunk[j])) for j in ordered
        ]
        lines += [_Line(heading), *studies, *summaries("mean", groups)] if by else studies
    name = "mean of all, as mixed" if engine.data.variables else "mean of all"
    mean, new_study = summaries(name, None)
    return [*lines, _Line(""), mean] if by else [*lines, _Line(""), mean, new_study]


def forest(
    result: Result,
    term: GroupValue,
    level: float,
    by: str | None,
    order: str,
    ratios: bool,
    null: float | None,
    ax: Axes | None,
) -> Figure:
    lines = _lines(result, term, level, by, order)
    groups, value = axis_names(result, term)
    shown: Callable[..., Floats] = np.exp if ratios else np.asarray
    heaviest = max(line.weight or 0 for line in lines if line.kind == "study")
    spread = np.nanmedian([line.ends[2] - line.ends[0] for line in lines if line.ends])
    tau, i_squared = heterogeneity(result, level)["median"][:2]

    def written(x: float) -> str:
        return (f"{x:.2f}" if 0.05 < x < 1000 else f"{x:.2g}") if ratios else number(x, spread / 6)

    with canvas(ax, 1.6 + 0.235 * len(lines)) as axes:
        (main,) = axes
        main.set_xscale("log" if ratios else "linear")

        def beside(text: str, y: float, points: float, *, bold: bool) -> None:
            where = (1, y), (points, 0), ("axes fraction", "data"), "offset points"
            main.annotate(
                text,
                *where,
                ha="right",
                va="center",
                fontsize=8.5,
                weight="bold" if bold else None,
                annotation_clip=False,
            )

        cells = [[written(x) for x in shown(line.ends)] for line in lines]
        texts = [f"{ends[1]} [{ends[0]}, {ends[2]}]" if ends else "" for ends in cells]
        right = 12 + 5.2 * max(20, *map(len, texts))
        beside(f"estimate [{100 * level:g}%]", -1, right, bold=True)
        beside("weight", -1, right + 46, bold=True)
        for y, (line, text) in enumerate(zip(lines, texts, strict=True)):
            beside(text, y, right, bold=line.kind == "mean")
            weight = "" if line.weight is None else f"{line.weight:.1%}"
            beside(weight, y, right + 46, bold=line.kind == "mean")
            x = shown(line.ends)
            if line.kind == "study":
                main.plot(x[::2], [y, y], color=INK, lw=0.9)
                main.plot(
                    x[1], y, "s", color=INK, ms=2 + 6 * ((line.weight or 0) / heaviest) ** 0.5
                )
                main.plot(
                    shown(line.pooled),
                    [y + 0.36] * 3,
                    "o-",
                    color=POOLED,
                    lw=0.8,
                    ms=2.2,
                    markevery=[1],
                )
            elif line.kind == "mean":
                main.fill(x[[0, 1, 2, 1]], y + np.array([0, 0.33, 0, -0.33]), color=INK, lw=0)
            elif line.kind == "new":
                main.plot(x[::2], [y, y], color=ACCENT, lw=2.5, solid_capstyle="butt")
        main.axvline(float(ratios) if null is None else null, color=RAW, lw=0.8, zorder=0)
        main.set_yticks(range(len(lines)), [label(line.name, 28) for line in lines], fontsize=8.5)
        for tick, line in zip(main.get_yticklabels(), lines, strict=True):
            tick.set_fontweight("bold" if line.kind in ("heading", "mean") else "normal")
        main.tick_params(axis="y", length=0)
        main.spines["left"].set_visible(False)
        residual = "Residual " if result.engine.data.variables else ""
        main.set(
            ylim=(len(lines) - 0.3, -1.5),
            xlabel=f"exp({value}), on a log scale" if ratios else value,
        )
        entitle(main, f"{residual}τ = {tau:.2g}, I² = {i_squared:.0%}", 9)
        if ratios:
            plain_log(main, np.geomspace(*main.get_xlim()))
        main.plot([], [], "s-", color=INK, lw=0.9, ms=4, label=f"each {groups} alone")
        main.plot([], [], "o-", color=POOLED, lw=0.8, ms=2.2, label="partially pooled")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)
