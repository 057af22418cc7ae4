"""The answers of `Fit` that say how far to trust it."""

import warnings
from collections.abc import Mapping
from typing import Any

from partialpool.analysis.question.named import find_factor
from partialpool.analysis.trust.audit import audit
from partialpool.analysis.trust.by_row import loo_by_row, residuals
from partialpool.analysis.trust.checks import check
from partialpool.analysis.trust.loo import leaves_out_rows, loo
from partialpool.analysis.trust.sensitivity import Alternatives, sensitivity
from partialpool.api.base import Fitted
from partialpool.api.findings import Findings, Table, as_table
from partialpool.data.reduce.user_rows import user_rows
from partialpool.data.user_rows import UserRows
from partialpool.errors import AccuracyWarning
from partialpool.inference.seeds import Seed
from partialpool.numerics.work import working
from partialpool.present.arviz import to_arviz
from partialpool.spec.options import whole

_MOST_LIKELIHOODS = 50_000_000  # draws times rows, that ArviZ data get unasked: 400 MB


class Trust(Fitted):
    def _user_rows(self, given: Any = None) -> UserRows:
        return user_rows(self._result.engine.data, self._result.request, given)

    def check(self) -> Findings:
        """Look for a better family, wild groups, heavy tails, unequal noise, curvature and serial correlation."""
        with working("Checking"):
            return self._findings(check(self._result), "checks")

    def loo(self, factor: str | None = None, *, by: str = "group", rows: Any = None) -> Findings:
        """Predict each group from all the others. By default, the factor with the fewest groups.

        Args:
            by: "row" predicts each row from all the others instead, as R's loo package does.
            rows: the fitted table, where it was lazy or very long, so that the fit did not keep it.
        """
        if leaves_out_rows(by, factor, rows):
            with working("Leaving rows out"):
                return self._findings(loo_by_row(self._result, self._user_rows(rows)))
        engine = self._result.engine
        sizes = [len(f) for f in engine.data.factors]
        with working("Leaving groups out"):
            fewest = sizes.index(min(sizes)) if sizes else None
            return self._findings(loo(self._result, find_factor(engine, factor, fewest)))

    def residuals(self, rows: Any = None) -> Table:
        """For each row, in order: its `fitted` mean, its `residual`, and its `score`.

        The score says how far out the row lies among what the other rows predict for it. If the model
        is right, the scores are standard normal in every family. `rows` is as in `loo`.
        """
        with working("Leaving rows out"):
            fitted_rows = self._user_rows(rows)
            diagnosis = residuals(self._result, fitted_rows)
        for note in diagnosis.notes:
            warnings.warn(note, AccuracyWarning, stacklevel=2)
        pandas = self._result.engine.data.origin.pandas
        return as_table(diagnosis.table, pandas, fitted_rows.index)

    def sensitivity(self, priors: Alternatives | None = None, level: float = 0.95) -> Findings:
        """How everything moves under other priors: a list of `priors` dicts, or a dict that names them."""
        with working("Trying priors"):
            return self._findings(sensitivity(self._result, priors, level), "sensitivity")

    def to_arviz(
        self,
        n: int = 4000,
        *,
        seed: Seed = None,
        log_likelihood: bool | None = None,
        rows: Any = None,
    ) -> Any:
        """`n` draws as ArviZ data, with the groups' labels as coordinates; for NUTS, its chains.

        Args:
            log_likelihood: whether to add each row's, at the same draws. By default it comes if the
                fit kept its rows or they are given, and it takes at most 400 MB.
            rows: as in `loo`.
        """
        count = whole("n", n, 4)
        data = self._result.engine.data
        if log_likelihood is None:
            is_small = (
                self._result.posterior.accuracy.draws or count
            ) * data.rows <= _MOST_LIKELIHOODS
            log_likelihood = rows is not None or (is_small and data.user_rows is not None)
        with working("Drawing"):
            fitted_rows = self._user_rows(rows) if log_likelihood else None
            return to_arviz(self._result.predictive, count, self._seed(seed), fitted_rows)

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

    @property
    def log_likelihood(self) -> float | None:
        """The maximum of an ml fit, or the restricted one of a reml fit, as lme4's logLik; else None."""
        return self._result.log_likelihood

    @property
    def aic(self) -> float | None:
        """Twice the number of estimated parameters, less twice `log_likelihood`; None without that."""
        return self._result.aic
