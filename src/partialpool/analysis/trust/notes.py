"""A fit's notes: its own, and those of the checks that cost little."""

from partialpool.analysis.trust.checks import run_checks, sentences
from partialpool.analysis.trust.sensitivity import prior_notes
from partialpool.inference.result import Result
from partialpool.numerics import costs


def all_notes(result: Result) -> list[str]:
    engine = result.engine
    notes = list(result.notes)
    # A plug-in SD of zero would make every group look wild, so such fits get only the cheapest check.
    seconds = 0.0 if result.posterior.plugin else costs.NOTES
    checks, _ = run_checks(result, seconds)
    notes += sentences(checks)
    if 20 * len(result.posterior.integral.nodes) * engine.effort.node < seconds:
        notes += prior_notes(result)
    return notes
