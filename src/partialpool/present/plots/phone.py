"""Lays a finished picture out again for a phone, so that nothing in it is computed twice."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.present.plots.crowding import uncrowd
from partialpool.present.plots.style import INK, wrapped

WIDTH = 3.6  # inches, which fill a screen of 390 pixels at about 100 to the inch
_LETTERS = 44  # of a title, that fit across it
_SIZE = 9  # points
_SMALL = 8
_LEGEND_LINE = 0.2  # inches


def _shared(panels: list[Axes]) -> tuple[bool, bool]:
    """Whether they have one x axis, and one y axis."""
    first = panels[0]
    last = panels[-1]
    return (
        first.get_shared_x_axes().joined(first, last),
        first.get_shared_y_axes().joined(first, last),
    )


def _rearrange(figure: Figure, panels: list[Axes]) -> None:
    """Two abreast if they need no more than one y axis, and otherwise one above the other."""
    same_x, same_y = _shared(panels)
    bare = not any(len(panel.get_yticks()) for panel in panels)
    columns = 2 if len(panels) > 2 and (bare or (same_x and same_y)) else 1
    rows = -(-len(panels) // columns)
    old_grid = panels[0].get_gridspec()
    assert old_grid is not None
    old_height = figure.get_figheight() / old_grid.nrows
    figure.set_figheight(0.6 + rows * min(old_height, 1.35 if columns == 2 else 2.4))
    grid = figure.add_gridspec(rows, columns)
    x_name = max((panel.get_xlabel() for panel in panels), key=len)
    y_name = max((panel.get_ylabel() for panel in panels), key=len)
    for i, panel in enumerate(panels):
        panel.set_subplotspec(grid[i])
        title = wrapped(panel.get_title("left"), (_LETTERS - 6) // columns)
        panel.set_title(title, loc="left", fontsize=_SMALL if columns == 2 else _SIZE)
        if same_x:
            lowest = i >= len(panels) - columns
            panel.tick_params(labelbottom=lowest)
            panel.set_xlabel(x_name if lowest else "")
        if same_y:
            panel.tick_params(labelleft=i % columns == 0)
            panel.set_ylabel(y_name if i == rows // 2 * columns else "")
        panel.set_xlabel(wrapped(panel.get_xlabel(), 32 // columns))
        panel.set_ylabel(wrapped(panel.get_ylabel(), 30))


def _restack_legend(figure: Figure) -> None:
    for legend in list(figure.legends):
        names = [text.get_text() for text in legend.get_texts()]
        handles = [handle for handle in legend.legend_handles if handle]
        columns = 2 if max(map(len, names), default=0) <= 18 else 1
        font = legend.get_texts()[0].get_fontproperties() if names else None
        title = legend.get_title().get_text()
        legend.remove()
        figure.legend(
            handles,
            [wrapped(name, _LETTERS) for name in names],
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            prop=font,
            labelcolor=INK,
            title=title or None,
            title_fontproperties=font,
        )
        figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * (len(names) // columns))


def for_phone(figure: Figure) -> Figure:
    """Changes the figure in place."""
    for panel in [panel for panel in figure.axes if not panel.get_visible()]:
        panel.remove()
    panels = list(figure.axes)
    title = figure.get_suptitle()
    if len(panels) > 1:
        _rearrange(figure, panels)
    else:
        # Long names of rows push the panel to the right, where its title would have no room.
        (panel,) = panels
        title = "\n".join(filter(None, [title, panel.get_title("left")]))
        panel.set_title("", loc="left")
        panel.set_xlabel(wrapped(panel.get_xlabel(), 26))
        panel.set_ylabel(wrapped(panel.get_ylabel(), 40))
    if title:
        figure.suptitle(wrapped(title, _LETTERS), x=0.02, ha="left", fontsize=_SIZE + 0.5)
    for panel in panels:
        panel.tick_params(labelsize=_SMALL)
    _restack_legend(figure)
    figure.set_figwidth(WIDTH)
    return uncrowd(figure)
