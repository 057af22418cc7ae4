"""Each group's curve, with its data, its band and its crossing of a threshold."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.lives.crossing import crossing
from partialpool.analysis.lives.passage import Passage, Threshold, curve_values
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.drawing import shared_points
from partialpool.analysis.question.named import find_group
from partialpool.analysis.question.quantity import Mean, in_unit, unit_name
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.present.plots.style import (
    ACCENT,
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

_PANELS, _DRAWS, _POINTS = 16, 1500, 300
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
    engine, observed, wanted = result.engine, family.data.observed, probabilities(level)
    codes, (start, end) = observed.linear.codes[family.factor], family.observed_range
    present = np.unique(codes)
    chosen = (
        np.array([find_group(engine, family.factor, g) for g in groups])
        if groups and engine.data.factors
        else present[spaced(len(present), _PANELS)]
    )
    # All the groups decide which way the curves go, although only some are shown.
    passage = threshold and Passage.of(result, family, threshold, direction, None, None)
    total, family = family.seen, family.only(chosen)
    times = None
    if passage:
        times = crossing(passage, family, level).select("lower", "median", "upper").to_numpy()
        finite = times[:, 1][np.isfinite(times[:, 1])]
        end = max(end, start + 1.15 * (finite.max(initial=start) - start))
    x = np.linspace(start, end, 60)
    points, likelihood = shared_points(result, _DRAWS), engine.likelihood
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
            own = np.flatnonzero(codes == group)
            own = own[spaced(len(own), _POINTS)]
            sides = np.zeros(len(own)) if observed.censored is None else observed.censored[own]
            for side in np.unique(sides):
                some, (marker, name) = own[sides == side], _MARKS[int(side)]
                at = observed.variables[Name(family.x)][some]
                panel.plot(
                    at,
                    y[some],
                    marker,
                    color=RAW if side else INK,
                    ms=2.2 + 1.3 * abs(side),
                    label=name,
                )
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
        x_name, y_name = engine.data.design.axis_name(family.x), unit_name(engine.data)
        label_panels(axes, columns, family.labels.to_list(), x_name, y_name)
        name = label(family.data.factors[family.factor].name, 30)
        title = f"Each {name}'s curve{showing(len(chosen), total)}" if name else "The fitted curve"
        headline(axes, ax is None, title)
        legend(axes, ax is None, int(np.argmax([len(panel.lines) for panel in axes])))
    return figure_of(axes)
