"""A posterior by NUTS, sampled until its Monte Carlo error meets the tolerance or the budget ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

import numpy as np

from partialpool.engines.choose import joint_parts
from partialpool.errors import InputError
from partialpool.inference.posterior import Accuracy, Posterior
from partialpool.inference.probes import pick
from partialpool.inference.seeds import fit_seed
from partialpool.integrate.target import Function, Integral, Nodes, largest_error, mean_and_sd
from partialpool.mcmc import chains
from partialpool.mcmc.joint import Joint
from partialpool.mcmc.sampled import Sampled
from partialpool.mcmc.samplers import Run, nuts, tune
from partialpool.model.base import Model
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats

CHAINS = 4
FIRST_DRAWS = 1000  # in each chain
_WARM_UP = 600
MAX_DRAWS = 100_000  # over all chains
MAX_NUMBERS = 250_000_000  # draws times coordinates
# Coordinates for which a low-rank metric pays: it learns how factors trade off, at a cubic cost.
# With few groups it suits only the bulk, and sticks in the scales' tails.
_LOW_RANK = range(100, 600)
_TARGETS = (0.9, 0.98)  # of the acceptance; the second answers divergences
_RETRY_NECK = 0.005  # after divergences: the quantile of an SD that the parameterization must suit
_LEAST_GROWTH = 1.3  # a longer run starts anew, so it is not worth making for fewer times the draws


@dataclass(frozen=True)
class Draws:
    """The draws as a `Density`. A point is a draw's number, by which the engine looks it up."""

    diverging: Bools  # (chains, n)

    def cloud(self) -> Nodes:
        size = self.diverging.size
        return Nodes(np.arange(size, dtype=np.float64)[:, None], np.full(size, 1 / size))

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        values = function(cloud.points)
        return np.hstack(
            [mean_and_sd(values, cloud.weights), np.quantile(values, probabilities, axis=1).T]
        )

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        size = self.diverging.size
        return rng.choice(size, count, replace=count > size)[:, None].astype(np.float64)


def _judge(engine: Sampled, run: Run) -> Accuracy:
    """By the free parameters and a few groups of each value, on the link's scale."""
    rng = np.random.default_rng(0)
    asks = []
    for value in engine.group_values:
        probes, _ = pick(engine.groups(value), engine.model.traits(value))
        ask = engine.model.ask(value, np.unique(probes))
        asks.append(replace(ask, quantity="linear") if ask.quantity == "response" else ask)
    watched = [engine.report(engine.thetas)[[p.free for p in engine.reported]]]
    watched += [values.T for values in engine.draw(engine.thetas, asks, rng)]
    draws = np.vstack(watched).reshape(-1, *run.diverging.shape)
    units = chain((p.least_unit for p in engine.reported if p.free), repeat(0.0))
    error = largest_error(*map(chains.monte_carlo_error, draws, units))
    tolerance = engine.request.tolerance
    return Accuracy(
        "nuts",
        engine.joint.hyperparameters,
        run.evaluations,
        error,
        max(tolerance.reached(error), tolerance.usual),
        ess=float(chains.bulk_ess(draws).min()),
        draws=run.diverging.size,
        rhat=float(chains.rhat(draws).max()),
        divergences=int(run.diverging.sum()),
    )


def _growth(error: float, aim: float) -> float:
    """The factor on the draws that should meet the aim, as the error falls with their root."""
    return max(2, 1.4 * (error / aim) ** 2)


def _refuse_size(joint: Joint) -> None:
    if not joint.dimension:
        raise InputError("Every parameter is known, so there is nothing to sample.")
    if CHAINS * FIRST_DRAWS * joint.dimension > MAX_NUMBERS:
        raise InputError(
            f"NUTS would have to sample {joint.dimension:,} values, past its limit of "
            f"{MAX_NUMBERS // (CHAINS * FIRST_DRAWS):,}. Keep one varying effect, or use fewer groups."
        )


def _run_until_accurate(model: Model, joint: Joint, seed: int) -> tuple[Sampled, Run, Accuracy]:
    """The last of some ever longer runs. One that diverges is tried once more, with shorter steps."""
    request = model.request
    # A spline's penalised coefficients trade off too, once the rows weigh unequally.
    as_if_larger = _LOW_RANK.start if model.data.design.penalised else 0
    low_rank = joint.dimension + as_if_larger in _LOW_RANK
    draws = FIRST_DRAWS
    targets = list(_TARGETS)
    spent = 0.0
    while True:
        run = nuts(joint, CHAINS, draws, seed, tune=_WARM_UP, target=targets[0], low_rank=low_rank)
        engine = Sampled(joint, run.points.reshape(-1, joint.dimension))
        accuracy = _judge(engine, run)
        seconds = run.evaluations * costs.GRADIENT * (len(model.data.y) + costs.GRADIENT_ROWS)
        spent += seconds
        # How many times as long the next run may be, by memory and by time.
        room = min(MAX_DRAWS, MAX_NUMBERS / joint.dimension) / (CHAINS * draws)
        room = min(room, (costs.SAMPLING - spent) / seconds)
        # A longer run starts anew, and aims at the usual tolerance only if that is quick.
        usual_is_slow = seconds * _growth(accuracy.error, request.tolerance.usual) > costs.SECOND
        aim = request.tolerance.limit if usual_is_slow else request.tolerance.usual
        settled = accuracy.met and accuracy.error <= aim
        growth = 1 if settled else _growth(accuracy.error, aim)
        retry = accuracy.divergences and len(targets) > 1 and room >= 1
        if not retry and (settled or room < _LEAST_GROWTH):
            return engine, run, accuracy
        if retry:
            targets = targets[1:]
            joint.tune(engine.coordinates, request.parameterization, neck=_RETRY_NECK)
        draws = math.ceil(draws * min(growth, room, 2 if retry else 8))


def sample_model(model: Model, reason: str) -> Posterior:
    request = model.request
    joint = Joint(joint_parts(model))
    _refuse_size(joint)
    # Chains on similar posteriors would run side by side if they shared their random numbers.
    seed = fit_seed(request, model.data, request.seed)
    tune(joint, request.parameterization, seed)
    engine, run, accuracy = _run_until_accurate(model, joint, seed)
    density = Draws(run.diverging)
    integral = Integral(
        "nuts",
        density.cloud(),
        density,
        log_value=math.nan,
        error=accuracy.error,
        node_error=accuracy.error,
        evaluations=run.evaluations,
    )
    centre = engine.space.values(engine.coordinates.mean(axis=0)[None])
    return Posterior(
        engine,
        integral,
        integral.nodes,
        replace(accuracy, reason=reason),
        engine.look_up,
        centre,
        coordinates=engine.coordinates_of,
    )
