"""Labels that would print over each other are moved, turned or left out."""

from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

NAME = "name of a point"  # the gid of an annotation that may be moved
_GAP = 3  # points between neighbouring tick labels
# From a point to its name, in points, and how the name is aligned there.
_CORNERS = (
    ((4, 3), "left", "bottom"),
    ((4, -3), "left", "top"),
    ((-4, 3), "right", "bottom"),
    ((-4, -3), "right", "top"),
)


def _ticks_in_view(panel: Axes) -> list[Text]:
    low, high = sorted(panel.get_xlim())
    ticks = panel.get_xticklabels()
    return [t for t in ticks if t.get_text() and low <= t.get_position()[0] <= high]


def _collide(ticks: list[Text], dpi: float) -> bool:
    boxes = [tick.get_window_extent().padded(_GAP / 2 * dpi / 72) for tick in ticks]
    return any(left.overlaps(right) for left, right in pairwise(boxes))


def _are_numbers(ticks: list[Text]) -> bool:
    """Whether a reader can tell what a label would have said from its neighbours."""
    return all(set(tick.get_text()) <= set("0123456789.,%e+-\N{MINUS SIGN}") for tick in ticks)


def _thin_ticks(panel: Axes) -> bool:
    """Whether it had to."""
    ticks = _ticks_in_view(panel)
    dpi = panel.figure.dpi
    if any(tick.get_rotation() for tick in ticks) or not _collide(ticks, dpi):
        return False
    if not _are_numbers(ticks):
        panel.tick_params(axis="x", labelrotation=90)
        return True
    step = 2
    while _collide(ticks[::step], dpi):
        step += 1
    kept = ticks[::step]
    panel.set_xticks([t.get_position()[0] for t in kept], [t.get_text() for t in kept])
    return True


def _separate_names(panel: Axes) -> None:
    """Each name takes the first corner of its point that is free. Without one it is left out."""
    frame = panel.get_window_extent().padded(2)
    names = [t for t in panel.texts if isinstance(t, Annotation) and t.get_gid() == NAME]
    taken: list[Bbox] = []
    for name in names:
        name.set_visible(True)
        for offset, across, up in _CORNERS:
            name.set(position=offset, horizontalalignment=across, verticalalignment=up)
            box = name.get_window_extent()
            if all(frame.contains(x, y) for x, y in box.corners()) and not box.count_overlaps(
                taken
            ):
                taken.append(box)
                break
        else:
            name.set_visible(False)


def _lay_out(figure: Figure) -> None:
    if engine := figure.get_layout_engine():
        engine.execute(figure)


def _overhangs(panel: Axes) -> bool:
    """A layout can change which ticks there are, and then has left no room for a new last one."""
    edge = panel.figure.bbox.x1
    return any(tick.get_window_extent().x1 > edge for tick in _ticks_in_view(panel)[-1:])


def uncrowd(figure: Figure) -> Figure:
    """Lays the figure out at its present size."""
    _lay_out(figure)
    changed = [_thin_ticks(panel) for panel in figure.axes]
    if any(changed) or any(map(_overhangs, figure.axes)):
        _lay_out(figure)
    for panel in figure.axes:
        _separate_names(panel)
    return figure
