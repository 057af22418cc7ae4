"""Densities of two quantities, and their contours."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from partialpool.numerics.arrays import Floats
from partialpool.present.plots.style import POOLED

_MASSES = (0.95, 0.8, 0.6, 0.4, 0.2)  # within the contours


class Mesh(NamedTuple):
    x: Floats
    y: Floats
    density: Floats
    mass: Floats


def smooth_histogram(
    x: Floats, y: Floats, box: Sequence[Sequence[float]], weights: Floats | None = None
) -> Mesh:
    counts, across, up = np.histogram2d(x, y, 100, box, weights=weights)
    mass = gaussian_filter(counts, 22 * len(x) ** (-1 / 6))
    middles = np.meshgrid((across[1:] + across[:-1]) / 2, (up[1:] + up[:-1]) / 2, indexing="ij")
    return Mesh(middles[0], middles[1], mass, mass)


def funnel_mesh(x: Floats, y: Floats, low: float, high: float) -> Mesh:
    """Smoothed in units of x's spread at each height, so that a narrow neck stays narrow."""
    heights = np.linspace(low, high, 100)

    def local_mean(values: Floats, wanted_heights: Floats) -> Floats:
        sums = np.histogram(y, 100, (low, high), weights=values)[0]
        counts = np.histogram(y, 100, (low, high))[0].astype(float)
        return np.interp(
            wanted_heights,
            heights,
            gaussian_filter1d(sums, 4) / gaussian_filter1d(counts + 1e-9, 4),
        )

    logs = np.log(np.abs(x - local_mean(x, y)) + 1e-300)
    standard = (x - local_mean(x, y)) / np.exp(local_mean(logs, y))
    mesh = smooth_histogram(standard, y, [(-8, 8), (low, high)])
    spread = np.exp(local_mean(logs, mesh.y))
    return Mesh(local_mean(x, mesh.y) + spread * mesh.x, mesh.y, mesh.mass / spread, mesh.mass)


def contours(ax: Axes, mesh: Mesh, colour: str = POOLED) -> None:
    x, y, density, mass = mesh
    order = np.argsort(-density, axis=None)
    inside = np.cumsum(mass.flat[order]) / mass.sum()
    levels = np.unique(
        [*density.flat[order[np.searchsorted(inside, _MASSES)]], density.max() * 1.001]
    )
    shades = [to_rgba(colour, alpha) for alpha in np.linspace(0.08, 0.6, len(levels) - 1)]
    ax.contourf(x, y, density, levels, colors=shades)
    ax.contour(x, y, density, levels[:-1], colors=colour, linewidths=0.6)
