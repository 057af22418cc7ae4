"""The forest plot of a meta-analysis, as a journal prints it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from partialpool.analysis.answers.estimates import Estimates, common_mean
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
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import show


@dataclass(frozen=True)
class _Line:
    """One line of a forest plot. Only a heading has no ends."""

    name: str
    kind: str = "heading"
    ends: tuple[float, ...] = ()  # the lower end, the estimate and the upper end
    weight: float | None = None
    pooled: tuple[float, ...] = ()


def _subgroups(result: Result, term: GroupValue | None, by: str | None) -> list[tuple[str, Ints]]:
    data = result.engine.data
    categorical = data.design.coding.categorical
    known: dict[str, tuple[pl.Series, Floats | Ints]]
    if term is None:
        count = len(data.observed.y)
        effects = ""
        known = {
            name: (data.design.levels[name], data.observed.variables[v])
            for v, name in categorical.items()
        }
    else:
        factor = data.factors[term.factor]
        count = len(factor)
        effects = f" + (1 | {factor.name})"
        known = {
            data.factors[f].name: (data.factors[f].labels, data.linear.codes[f][factor.example])
            for f in factor.enclosing
        }
        known |= {
            name: (data.design.levels[name], data.variables[v][factor.example])
            for v, name in categorical.items()
            if v in factor.constant
        }
    if by is None:
        return [("", np.arange(count))]
    if by not in known:
        raise InputError(
            f"Subgroups need {quoted(by)} in the formula, as a category of whole studies: '... ~ factor({by}){effects}'."
        )
    labels, codes = known[by]
    return [(f"{by}: {name}", np.flatnonzero(codes == i)) for i, name in enumerate(labels)]


def _studies(result: Result, term: GroupValue | None, level: float) -> list[_Line]:
    if term is None:
        estimates = Estimates.of_rows(result.engine.data)
        ends = estimates.y[:, None] + np.outer(estimates.errors, ndtri(probabilities(level)))
        weights = estimates.errors**-2 / np.sum(estimates.errors**-2)
        return [_Line(f"study {j + 1}", "study", tuple(ends[j]), w) for j, w in enumerate(weights)]
    alone, pooled = (term_table(result, term, level, pooling) for pooling in ("none", "partial"))
    ends, shrunk = (
        table.select("lower", "estimate", "upper").to_numpy() for table in (alone, pooled)
    )
    shares = study_weights(result, term.factor)
    return [
        _Line(name, "study", tuple(ends[j]), shares[j], tuple(shrunk[j]))
        for j, name in enumerate(alone["group"])
    ]


def _lines(
    result: Result, term: GroupValue | None, level: float, by: str | None, order: str
) -> list[_Line]:
    data = result.engine.data
    studies = _studies(result, term, level)
    everyone = np.arange(len(studies))
    places: Floats | Ints = everyone
    if order == "estimate":
        places = np.array([study.ends[1] for study in studies])
    elif order == "data" and term is not None:
        places = np.unique(data.linear.codes[term.factor], return_index=True)[1]

    def summaries(name: str, groups: Ints | None) -> list[_Line]:
        members = everyone if groups is None else groups
        weight = float(np.nansum([studies[j].weight or 0 for j in members]))
        if term is None:
            centre = common_mean(result, members, probabilities(level))
            return [_Line(name, "mean", tuple(centre[2:]), weight)]
        centre, new = population_and_new(result, term, level, groups)
        mean = _Line(name, "mean", tuple(centre[2:]), weight)
        return [mean, _Line("a new study", "new", tuple(new[2:]))]

    lines: list[_Line] = []
    for heading, groups in _subgroups(result, term, by):
        ordered = [studies[j] for j in groups[np.argsort(places[groups], kind="stable")]]
        lines += [_Line(heading), *ordered, *summaries("mean", groups)] if by else ordered
    overall = summaries("mean of all, as mixed" if data.variables else "mean of all", None)
    return [*lines, _Line(""), *(overall[:1] if by else overall)]


def _in_view(lines: list[_Line], null: float) -> tuple[float, float]:
    """The axis's ends. A very wide interval is clipped, rather than squeeze the rest."""
    ends = np.array([line.ends for line in lines if line.ends])
    means = [end for line in lines if line.kind == "mean" for end in line.ends]
    kept = np.array([*ends[:, 1], *means, null])
    kept = kept[np.isfinite(kept)]
    reach = max(np.ptp(kept), np.nanmedian(ends[:, 2] - ends[:, 0]))
    low = max(np.nanmin(ends, initial=null), kept.min() - reach)
    high = min(np.nanmax(ends, initial=null), kept.max() + reach)
    return low, high


def _title(result: Result, term: GroupValue | None, level: float) -> str:
    moderated = bool(result.engine.data.variables)
    if term is not None:
        tau, i_squared = heterogeneity(result, level)["median"][:2]
        return f"{'Residual ' if moderated else ''}τ = {tau:.2g}, I² = {i_squared:.0%}"
    if not (test := Estimates.of_rows(result.engine.data).cochran()):
        return "Common effect"
    i_squared = 1 - test.df / max(test.statistic, test.df)
    return f"Common effect. {'Residual ' if moderated else ''}{test.written('Q')}, I² = {i_squared:.0%}"


def forest(
    result: Result,
    term: GroupValue | None,
    level: float,
    by: str | None,
    order: str,
    ratios: bool,
    null: float | None,
    ax: Axes | None,
) -> Figure:
    """Without a `term`, each row is a study and all share one effect."""
    lines = _lines(result, term, level, by, order)
    groups, value = "study", label(show(result.request.formula.response), 45)
    if term is not None:
        groups, value = axis_names(result, term)
    shown: Callable[..., Floats] = np.exp if ratios else np.asarray
    null = float(ratios) if null is None else null
    low, high = _in_view(lines, np.log(null) if ratios else null)
    heaviest = max(line.weight or 0 for line in lines if line.kind == "study")
    spread = np.nanmedian([line.ends[2] - line.ends[0] for line in lines if line.ends])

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

        def interval(ends: tuple[float, ...], y: float, colour: str, width: float) -> None:
            x = shown(np.clip(ends[::2], low, high))
            main.plot(x, [y, y], color=colour, lw=width, solid_capstyle="butt")
            for end, arrow, clipped in zip(x, "<>", (ends[0] < low, ends[2] > high), strict=True):
                if clipped:
                    main.plot(end, y, arrow, color=colour, ms=3 + 1.6 * width, mew=0)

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
                interval(line.ends, y, INK, 0.9)
                main.plot(
                    x[1], y, "s", color=INK, ms=2 + 6 * ((line.weight or 0) / heaviest) ** 0.5
                )
                if line.pooled:
                    interval(line.pooled, y + 0.36, POOLED, 0.8)
                    main.plot(shown(line.pooled[1]), y + 0.36, "o", color=POOLED, ms=2.2)
            elif line.kind == "mean":
                main.fill(x[[0, 1, 2, 1]], y + np.array([0, 0.33, 0, -0.33]), color=INK, lw=0)
            elif line.kind == "new":
                interval(line.ends, y, ACCENT, 2.5)
        main.axvline(null, color=RAW, lw=0.8, zorder=0)
        main.set_yticks(range(len(lines)), [label(line.name, 28) for line in lines], fontsize=8.5)
        for tick, line in zip(main.get_yticklabels(), lines, strict=True):
            tick.set_fontweight("bold" if line.kind in ("heading", "mean") else "normal")
        main.tick_params(axis="y", length=0)
        main.spines["left"].set_visible(False)
        margin = 0.04 * (high - low)
        main.set(
            xlim=shown([low - margin, high + margin]),
            ylim=(len(lines) - 0.3, -1.5),
            xlabel=f"exp({value}), on a log scale" if ratios else value,
        )
        entitle(main, _title(result, term, level), 9)
        if ratios:
            plain_log(main, np.geomspace(*main.get_xlim()))
        if term is not None:
            main.plot([], [], "s-", color=INK, lw=0.9, ms=4, label=f"each {groups} alone")
            main.plot([], [], "o-", color=POOLED, lw=0.8, ms=2.2, label="partially pooled")
            legend(axes, own_figure=ax is None)
    return figure_of(axes)
