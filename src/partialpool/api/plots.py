"""`fit.plot`. Each picture returns a matplotlib figure, and draws into `ax` if it is given one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from partialpool.analysis import decide
from partialpool.analysis.asking import find_factor, find_term
from partialpool.analysis.checks import check
from partialpool.analysis.curves import Curves, numeric_columns
from partialpool.analysis.sensitivity import Alternatives, sensitivity
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.models.base import Term
from partialpool.spec.request import whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw(picture: str, *arguments: Any) -> "Figure":
    """Imports matplotlib only now."""
    module, function = picture.split(".")
    figure: Figure = getattr(import_module(f"partialpool.present.plots.{module}"), function)(
        *arguments
    )
    return figure


@dataclass(frozen=True)
class Plots:
    _result: Result

    def _term(self, term: str | None, factor: str | None) -> Term:
        """A picture may pick: by default the last term of the factor with most groups."""
        model = self._result.model
        if term is None:
            sizes = [len(own) for own in model.data.factors]
            f = find_factor(model, factor, sizes.index(max(sizes)) if sizes else None)
            return [t for t in model.terms if t.factor == f and t.quantity != "sigma"][-1]
        return find_term(model, term, factor)

    def forest(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        level: float = 0.95,
        most: int = 50,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Unpooled beside pooled intervals, with the population and a new group.

        Of more than `most` groups it shows some evenly spaced in rank, both ends among them.
        """
        return draw(
            "groups.forest",
            self._result,
            self._term(term, factor),
            level,
            whole("most", most, 2),
            ax,
        )

    def shrinkage(
        self, term: str | None = None, factor: str | None = None, *, ax: "Axes | None" = None
    ) -> "Figure":
        """From each raw value to the pooled one, by the amount of data."""
        return draw("groups.shrinkage", self._result, self._term(term, factor), ax)

    def intervals(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Intervals against the observed value, unpooled beside pooled."""
        return draw("groups.intervals", self._result, self._term(term, factor), level, ax)

    def ranks(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        best: str = "high",
        level: float = 0.95,
        most: int = 40,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Expected ranks with their intervals, beside the raw ranks; of many groups, both ends."""
        own = self._term(term, factor)
        table = decide.rank(self._result, own, best, 1, level)
        return draw(
            "groups.ranks",
            table,
            f"Ranks by {own.name}; 1 is the {best}est",
            whole("most", most, 2),
            ax,
        )

    def hyperparameters(
        self, names: Sequence[str] | None = None, *, ax: "Axes | None" = None
    ) -> "Figure":
        """Prior against posterior."""
        return draw(
            "population.hyperparameters",
            self._result.bayesian,
            [names] if isinstance(names, str) else names,
            ax,
        )

    def joint(
        self, first: str | None = None, second: str | None = None, *, ax: "Axes | None" = None
    ) -> "Figure":
        """The joint density of two parameters, such as "alpha" and "beta", with their marginals."""
        return draw("population.joint", self._result.bayesian, first, second, ax)

    def means_by_sd(
        self, term: str | None = None, factor: str | None = None, *, ax: "Axes | None" = None
    ) -> "Figure":
        """Each group's conditional mean as a function of the SD, over that SD's posterior."""
        return draw("population.means_by_sd", self._result, self._term(term, factor), ax)

    def curves(
        self,
        x: str | None = None,
        threshold: float | None = None,
        *,
        relative: bool = False,
        groups: Sequence[object] | None = None,
        at: Mapping[str, object] | None = None,
        factor: str | None = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Each group's curve with its data and band, and its crossing of a `threshold`."""
        model = self._result.model
        if not model.has_curves:
            raise InputError("In this family a group has no curve. Use binomial or poisson.")
        x = x or next(iter(numeric_columns(model.data)), "")
        family = Curves.of(model.data, self._term(None, factor).factor, x, at)
        return draw("curves.curves", self._result, family, threshold, relative, groups, level, ax)

    def checks(self, *, ax: "Axes | None" = None) -> "Figure":
        """The residuals and the groups' scores behind `check()`."""
        return draw("findings.checks", check(self._result), ax)

    def sensitivity(
        self, priors: Alternatives | None = None, *, level: float = 0.95, ax: "Axes | None" = None
    ) -> "Figure":
        """What moves most under other priors."""
        return draw("findings.sensitivity", sensitivity(self._result, priors, level), ax)

    def funnel(self, *, sampler: str = "nuts", ax: "Axes | None" = None) -> "Figure":
        """A sampler's draws and divergences in each parameterization, over the exact density."""
        from partialpool.analysis.funnel import funnel  # compiled, so only when needed

        model = self._result.bayesian.model
        return draw(
            "findings.funnel",
            funnel(model.request, model.data, sampler, False, None, 0.5, None, None),
            ax,
        )
