"""The answers of `Fit` that say how far to trust it."""

from collections.abc import Mapping
from typing import Any

from partialpool.analysis.question.named import find_factor
from partialpool.analysis.trust.audit import audit
from partialpool.analysis.trust.checks import check
from partialpool.analysis.trust.loo import loo
from partialpool.analysis.trust.sensitivity import Alternatives, sensitivity
from partialpool.api.base import Fitted
from partialpool.api.findings import Findings
from partialpool.inference.seeds import Seed
from partialpool.numerics.work import working
from partialpool.present.arviz import to_arviz
from partialpool.spec.options import whole


class Trust(Fitted):
    def check(self) -> Findings:
        """Look for a better family, wild groups, heavy tails, unequal noise, curvature and serial correlation."""
        with working("Checking"):
            return self._findings(check(self._result), "checks")

    def loo(self, factor: str | None = None) -> Findings:
        """Predict each group from all the others. By default, the factor with the fewest groups."""
        engine = self._result.engine
        sizes = [len(f) for f in engine.data.factors]
        with working("Leaving groups out"):
            fewest = sizes.index(min(sizes)) if sizes else None
            return self._findings(loo(self._result, find_factor(engine, factor, fewest)))

    def sensitivity(self, priors: Alternatives | None = None, level: float = 0.95) -> Findings:
        """How everything moves under other priors: a list of `priors` dicts, or a dict that names them."""
        with working("Trying priors"):
            return self._findings(sensitivity(self._result, priors, level), "sensitivity")

    def to_arviz(self, n: int = 4000, *, seed: Seed = None) -> Any:
        """`n` draws as ArviZ data, with the groups' labels as coordinates; for NUTS, its chains."""
        with working("Drawing"):
            return to_arviz(self._result.predictive, whole("n", n, 4), self._seed(seed))

    def audit(self, draws: Any, names: Mapping[str, str] | None = None) -> Findings:
        """Say where your own MCMC draws of this model differ from the exact posterior.

        Args:
            draws: ArviZ data, a data frame, or a dict of arrays shaped (chains, draws[, groups]).
            names: from your names to ours, as in
                {"tau": "sd(Intercept|school)", "theta": "Intercept|school"}. The second form is
                every group's own value, by label or else in the order of `groups()`.
        """
        return self._findings(audit(self._result, draws, names))

    @property
    def log_evidence(self) -> float | None:
        """The log marginal likelihood; None under a flat prior, a plug-in method or NUTS, or if too large to factor."""
        return self._result.posterior.log_evidence
