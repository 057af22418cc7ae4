"""Samplers of a joint density: NUTS through nutpie, and a plain random walk."""

import ctypes
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from partialpool.errors import InputError
from partialpool.mcmc.joint import Joint
from partialpool.numerics.arrays import Bools, Floats
from partialpool.numerics.work import advance, thread_count

INSTALL = 'pip install ".[mcmc]" in the partialpool folder'
_BETWEEN_UPDATES = 0.25  # seconds, of the progress bar
_THREADED_ROWS = 3000  # with fewer rows, the chains' gradients would only queue for the GIL


@dataclass(frozen=True)
class Run:
    """After warm-up. Arrays start with (chains, draws)."""

    points: Floats
    diverging: Bools
    acceptance: float
    evaluations: int  # of the density and its gradient


def has_nuts() -> bool:
    return importlib.util.find_spec("nutpie") is not None


def _density_for_thread(joint: Joint) -> Callable[[Floats], tuple[float, Floats]]:
    # Keeps the calling thread's Python state, which would else be made anew for every gradient.
    ctypes.pythonapi.PyGILState_Ensure()
    return joint.density()


def nuts(
    joint: Joint,
    chains: int,
    draws: int,
    seed: int,
    tune: int = 400,
    target: float = 0.8,
    low_rank: bool = False,
) -> Run:
    """The only use of nutpie. `target` is the acceptance that the step size aims for."""
    if not has_nuts():
        raise InputError(f"NUTS needs the extra 'mcmc'. Install it with: {INSTALL}.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # ArviZ announces its plans on import
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

    joint.density()(joint.initial_point(0))  # compiles outside the sampler's threads
    drawn = [0] * chains  # so far, with those of the warm-up

    def recorder(seed1: int, seed2: int, chain: int) -> Callable[[Floats], dict[str, Floats]]:
        def record(point: Floats) -> dict[str, Floats]:
            drawn[chain] += 1
            return {"point": point.copy()}

        return record

    model = from_pyfunc(
        joint.dimension,
        partial(_density_for_thread, joint),
        recorder,
        [np.dtype("float64")],
        [(joint.dimension,)],
        ["point"],
        make_initial_point_fn=joint.initial_point,
    )
    cores = thread_count() if len(joint.engine.data.y) > _THREADED_ROWS else 1
    options: dict[str, object] = {
        "chains": chains,
        "draws": draws,
        "tune": tune,
        "target_accept": target,
        "cores": cores,
    }
    if "adaptation" in inspect.signature(nutpie.sample).parameters:
        options["adaptation"] = "low_rank" if low_rank else "diag"
    else:  # the last nutpie for Python 3.11
        options["low_rank_modified_mass_matrix"] = low_rank
    running = nutpie.sample(
        model, seed=seed + 1, save_warmup=False, progress_bar=False, blocking=False, **options
    )
    try:
        trace = _wait(running, drawn, chains * (tune + draws))
    except KeyboardInterrupt:
        running.cancel()
        raise
    except RuntimeError as error:
        raise InputError(
            f"NUTS found no point to start from. Check the priors' units. ({error})"
        ) from None
    # Indexing works on both of the types that nutpie's versions return.
    stats = {
        name: trace["sample_stats"][name].values
        for name in ("diverging", "mean_tree_accept", "n_steps")
    }
    points = trace["posterior"]["point"].values
    return Run(
        points,
        stats["diverging"],
        float(stats["mean_tree_accept"].mean()),
        int(stats["n_steps"].sum()),
    )


def _wait(running: Any, drawn: list[int], total: int) -> Any:
    """Meanwhile it moves the progress bar, which shows the time that is left."""
    while True:
        try:
            return running.wait(timeout=_BETWEEN_UPDATES)
        except TimeoutError:
            advance(sum(drawn), total)


def metropolis(joint: Joint, draws: int, seed: int, step: float) -> Run:
    """One chain that moves every coordinate at once, from the centre and with no warm-up."""
    rng = np.random.default_rng(seed)
    points = step * rng.standard_normal((draws, joint.dimension))  # each move gives way to its draw
    current = np.append(joint.start, np.zeros(len(joint.centering)))
    density = joint.density()
    current_log_density = density(current)[0]
    accepted = 0
    for row, log_uniform in zip(points, -rng.standard_exponential(draws), strict=True):
        proposal = current + row
        log_density = density(proposal)[0]
        if log_density - current_log_density > log_uniform:
            current = proposal
            current_log_density = log_density
            accepted += 1
        row[:] = current
    return Run(points[None], np.zeros((1, draws), dtype=bool), accepted / draws, draws)


def tune(joint: Joint, parameterization: str, seed: int, pilot: bool = True) -> None:
    """Sets the centering: from the guessed scales, and then from a short run if there is a `pilot`."""
    joint.tune(joint.start[None], "auto")
    points = joint.start[None]
    if pilot:
        run = nuts(joint, chains=2, draws=200, seed=seed + 1000, tune=250, target=0.85)
        points = run.points.reshape(-1, joint.dimension)
    joint.tune(points[:, : joint.hyperparameters], parameterization)
