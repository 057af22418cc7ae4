"""Which solver takes a model with normal rows."""

from itertools import pairwise

import numpy as np

from partialpool.model.normal import NormalModel
from partialpool.model.normal_data import NormalData
from partialpool.numerics.arrays import Floats
from partialpool.solvers.base import Effects, NoEffects, Solver
from partialpool.solvers.cells import merge_cells
from partialpool.solvers.tree.solver import TreeSolver


def weighted_rows(model: NormalModel, prepared: NormalData) -> tuple[list[Effects], Floats]:
    """The varying terms and the columns [x, y], with each row times the root of its weight."""
    weights = model.measured.size
    effects = [term.effects for term in model.terms.varying]
    if (weights == 1).all():
        return effects, prepared.columns
    effects = [e._replace(rows=e.rows._replace(z=e.rows.z * np.sqrt(weights))) for e in effects]
    return effects, prepared.columns * (weights > 0)  # which carry known errors already


def solver_for(model: NormalModel, prepared: NormalData, iterate: bool) -> Solver:
    data = model.data
    varying = model.terms.varying
    order = prepared.order
    if not varying:
        return NoEffects(prepared.columns)
    if prepared.nested and varying == model.terms.groups and len(varying) == len(data.factors):
        parents = [
            data.linear.codes[outer][data.factors[inner].example]
            for inner, outer in pairwise(order)
        ]
        sizes = [len(prepared.z[f]) for f in order]
        return TreeSolver(prepared.projections[order[0]], order, sizes, parents)
    return general_solver(*weighted_rows(model, prepared), model.request.seed if iterate else None)


def general_solver(effects: list[Effects], columns: Floats, seed: int | None = None) -> Solver:
    """With a `seed` for its simulations, it is the iterative one. Both are compiled, so they load late."""
    if seed is not None:
        from partialpool.solvers.iterative.solver import IterativeSolver

        return IterativeSolver(effects, columns, seed)
    from partialpool.solvers.sparse.solver import SparseSolver

    return SparseSolver(*merge_cells(effects, columns))
