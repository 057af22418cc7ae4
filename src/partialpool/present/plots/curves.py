"""Each group's curve, with its data, its band and its crossing of a threshold."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.lives.crossing import crossing
from partialpool.analysis.lives.knees import has_knee, knees
from partialpool.analysis.lives.passage import Passage, Threshold, curve_values
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import shared_points
from partialpool.analysis.question.named import find_group
from partialpool.analysis.question.quantity import Mean, in_unit, unit_name
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.present.plots.style import (
    ACCENT,
    GREEN,
    INK,
    POOLED,
    RAW,
    canvas,
    figure_of,
    headline,
    label,
    label_panels,
    legend,
    showing,
    spaced,
)
from partialpool.spec.options import probabilities
from partialpool.spec.syntax import Name

_PANELS = 16
_DRAWS = 1500
_POINTS = 300
_MARKS = {OBSERVED: ("o", "data"), RIGHT: ("^", "above this"), LEFT: ("v", "at most this")}


def curves(
    result: Result,
    family: Curves,
    threshold: Threshold | None,
    direction: str | None,
    groups: Sequence[object] | None,
    level: float,
    ax: Axes | None,
) -> Figure:
    result = result.predictive
    engine = result.engine
    observed = family.data.observed
    wanted = probabilities(level)
    codes = observed.linear.codes[family.factor]
    start, end = family.observed_range
    present = np.unique(codes)
    chosen = (
        np.array([find_group(engine, family.factor, g) for g in groups])
        if groups and engine.data.factors
        else present[spaced(len(present), _PANELS)]
    )
    # All the groups decide which way the curves go, although only some are shown.
    passage = threshold and Passage.of(
        result, family, threshold, direction, start=None, horizon=None
    )
    total = family.seen
    family = family.only(chosen)
    times = None
    if passage:
        times = crossing(passage, family, level).select("lower", "median", "upper").to_numpy()
        finite = times[:, 1][np.isfinite(times[:, 1])]
        end = max(end, start + 1.15 * (finite.max(initial=start) - start))
    bends = None
    if has_knee(result) and not passage:
        bends = knees(result, level).table.select("lower", "median", "upper").to_numpy()[chosen]
    x = np.linspace(start, end, 60)
    points = shared_points(result, _DRAWS)
    likelihood = engine.likelihood
    values = np.vstack(list(curve_values(result, family, points, x))).swapaxes(1, 2)
    means = Mean.of(engine, result.posterior.theta(points)).value(values)
    bands = np.quantile(means, wanted, axis=-1)
    offset = family.offset_at(observed.variables[Name(family.x)]) if family.offset else None
    y = in_unit(likelihood, observed, offset)
    columns = min(4, len(chosen)) if len(chosen) > 6 or len(chosen) == 4 else min(3, len(chosen))
    rows = -(-len(chosen) // columns)
    with canvas(
        ax, 1.3 + 1.55 * rows + (len(chosen) == 1), rows, columns, sharex=True, sharey=True
    ) as axes:
        for i, (panel, group) in enumerate(zip(axes, chosen, strict=False)):
            low, middle, high = bands[:, i]
            panel.fill_between(
                x, low, high, color=POOLED, alpha=0.22, lw=0, label=f"{100 * level:g}% band"
            )
            panel.plot(x, middle, color=POOLED, lw=1.2)
            group_rows = np.flatnonzero(codes == group)
            group_rows = group_rows[spaced(len(group_rows), _POINTS)]
            sides = (
                np.zeros(len(group_rows))
                if observed.censored is None
                else observed.censored[group_rows]
            )
            for side in np.unique(sides):
                marked = group_rows[sides == side]
                marker, name = _MARKS[int(side)]
                row_x = observed.variables[Name(family.x)][marked]
                panel.plot(
                    row_x,
                    y[marked],
                    marker,
                    color=RAW if side else INK,
                    ms=2.2 + 1.3 * abs(side),
                    label=name,
                )
            if bends is not None:
                panel.axvspan(bends[i, 0], bends[i, 2], color=GREEN, alpha=0.15, lw=0)
                panel.axvline(bends[i, 1], color=GREEN, lw=1, label="knee")
            if times is not None and threshold is not None:
                link = Mean.of(engine, result.posterior.centre)
                height = link.value(
                    threshold.at(result, result.posterior.centre).height(link.working(middle[:1]))
                ).item()
                panel.axhline(height, color=ACCENT, lw=0.7, ls="--", label="threshold")
                panel.plot(
                    np.minimum(times[i, [0, 2]], 2 * end - start),
                    [height] * 2,
                    color=ACCENT,
                    lw=2.6,
                    solid_capstyle="butt",
                    label="crossing",
                )
            panel.set_xlim(start - 0.04 * (end - start), end + 0.04 * (end - start))
        x_name = engine.data.design.axis_name(family.x)
        y_name = unit_name(engine.data)
        label_panels(axes, columns, family.labels.to_list(), x_name, y_name)
        name = label(family.data.factors[family.factor].name, 30)
        title = f"Each {name}'s curve{showing(len(chosen), total)}" if name else "The fitted curve"
        headline(axes, title, own_figure=ax is None)
        fullest = int(np.argmax([len(panel.lines) for panel in axes]))
        legend(axes, own_figure=ax is None, source=fullest)
    return figure_of(axes)
