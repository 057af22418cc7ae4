"""The answers of `Fit` about the formula's terms and parameters."""

from partialpool.analysis.answers.hypotheses import hypotheses
from partialpool.analysis.answers.term_tests import term_tests
from partialpool.analysis.answers.variance import variance_shares
from partialpool.api.base import Fitted
from partialpool.api.findings import Table
from partialpool.numerics.work import working


class Terms(Fitted):
    def hypothesis(self, *texts: str, level: float = 0.95) -> Table:
        """For each of some such as "a + 2 * b > 0": the left side less the right, and its `probability`.

        The names are those of `population()`.
        """
        with working("Drawing"):
            return self._table(hypotheses(self._result.bayesian, texts, level))

    def terms(self) -> Table:
        """For each term: its `df`, and as `p_value` the posterior mass that lies further out than zero."""
        with working("Drawing"):
            return self._table(term_tests(self._result.predictive))

    def variance(self, level: float = 0.95) -> Table:
        """Each group term's and the noise's share of the variance, which are the ICCs; and Nakagawa's R^2."""
        with working("Drawing"):
            return self._table(variance_shares(self._result, level))
