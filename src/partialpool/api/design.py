"""Before the experiment: simulated data, and studies of a design. After it: comparing fits."""

from collections.abc import Mapping
from typing import Any

from partialpool.analysis.design import study as studying
from partialpool.analysis.design.simulate import Simulator, fitted_splines
from partialpool.analysis.trust import compare as comparing
from partialpool.api.findings import Findings, Table, as_table
from partialpool.api.fitted import Fit
from partialpool.data.read.columns import index_of
from partialpool.errors import InputError
from partialpool.inference.seeds import Seed, as_number
from partialpool.numerics.work import working
from partialpool.request import make_request
from partialpool.spec.options import whole


def _simulator(
    formula: str, design: Any, truth: Mapping[str, float] | Fit, options: dict[str, Any]
) -> Simulator:
    units = penalised = None
    if isinstance(truth, Fit):
        units = truth._result.engine.data.design.coding
        penalised = fitted_splines(truth._result)
        request = truth._result.engine.request
        table = truth._result.population(0.5, "partial")
        inherited = {
            "family": request.family,
            "noise": "per-group" if request.own_noise else "shared",
        }
        inherited |= {"effects": f"student_t({request.effects_df})"} if request.effects_df else {}
        if options.get("family", request.family) == request.family:
            inherited["link"] = request.likelihood.link.name
        options = inherited | options
        named = {p.name for p in truth._result.engine.parameters if p.prior}
        truth = {
            name: value
            for name, value in table.select("parameter", "median").rows()
            if name in named
        }
    return Simulator.of(make_request(formula, **options), design, truth, units, penalised)


def simulate(
    formula: str,
    design: Any,
    truth: Mapping[str, float] | Fit,
    *,
    seed: Seed = None,
    **options: Any,
) -> Table:
    """The `design`, a table without the response, with a simulated response added.

    `truth` has a number for each parameter, or is a fit whose medians serve. `options` are those
    of `fit`, such as `family`. Each call gives a fresh data set, unless it has a `seed`.
    """
    with working("Simulating"):
        simulator = _simulator(formula, design, truth, options)
        return as_table(simulator.data_set(as_number(seed)), simulator.pandas, index_of(design))


def study(
    formula: str,
    design: Any,
    truth: Mapping[str, float] | Fit,
    *,
    replicates: int = 500,
    by: str | None = None,
    level: float = 0.95,
    collapse: float = 0.0,
    **options: Any,
) -> Findings:
    """RMSE, coverage and interval width of each kind of pooling, over simulated data sets.

    Each coefficient has a row too, with its `power`: how often its interval leaves out zero.

    Args:
        design, truth: as for `simulate`.
        by: a column of the design that sorts the groups, such as the length of a test.
        collapse: the plug-in SD at or below which it counts as collapsed.
        options: those of `fit`. `priors` are those of full Bayes.
    """
    with working("Simulating"):
        simulator = _simulator(formula, design, truth, options | {"method": "bayes"})
        diagnosis = studying.study(
            simulator, whole("replicates", replicates, 2), by, level, collapse
        )
    return Findings(diagnosis, simulator.pandas, "study")


def compare(
    *fits: Fit | Mapping[str, Fit] | list[Fit],
    factor: str | None = None,
    by: str = "group",
    rows: Any = None,
) -> Findings:
    """Fits to the same data, by how well they predict a left-out group or row, and by evidence.

    Pass the fits, or one dict that names them. The options are those of `Fit.loo`.
    """
    given = fits[0] if len(fits) == 1 and not isinstance(fits[0], Fit) else fits
    values = list(given.values() if isinstance(given, Mapping) else given)
    results = [fit._result for fit in values if isinstance(fit, Fit)]
    if len(results) < len(values):
        raise InputError("compare takes fits, or one dict of named fits.")
    names = [f"{i + 1}: {r.engine.request.formula.text}" for i, r in enumerate(results)]
    names = list(map(str, given)) if isinstance(given, Mapping) else names
    with working("Comparing"):
        diagnosis = comparing.compare(dict(zip(names, results, strict=True)), factor, by, rows)
    return Findings(diagnosis, results[0].engine.data.origin.pandas)
