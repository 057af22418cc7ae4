"""The sparse solver against dense algebra, on patterns that no formula gives yet as well as those that do."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from partialpool.solvers.base import Design, EffectPrior, Effects, LevelPrecision, Sums
from partialpool.solvers.cells import merge_cells
from partialpool.solvers.iterative.solver import IterativeSolver
from partialpool.solvers.sparse.solver import SparseSolver
from partialpool.solvers.weighted import Pairs

ROWS = 150


def groups(rng, codes, q=1):
    return Effects(codes.max() + 1, Design.of_groups(codes, rng.normal(size=(q, len(codes)))))


def every(rng, count, rows=ROWS):
    return rng.permutation(np.arange(rows) % count)


def lattice(rng, side, q=1):
    cells = np.arange(side * side).reshape(side, side)
    links = np.hstack(
        [[cells[1:].ravel(), cells[:-1].ravel()], [cells[:, 1:].ravel(), cells[:, :-1].ravel()]]
    )
    return groups(rng, every(rng, side * side), q)._replace(links=links)


def members(rng):
    first = every(rng, 20)
    levels = np.array([first, (first + rng.integers(1, 20, ROWS)) % 20])
    return Effects(20, Design(levels, rng.random((1, 2, ROWS)), np.ones((1, ROWS))))


def nested(rng):
    inner = every(rng, 50)
    return [groups(rng, inner // 10, 2), groups(rng, inner), groups(rng, np.arange(ROWS))]


LAYOUTS = {
    "nested": nested,
    "crossed": lambda rng: [groups(rng, every(rng, 30), 2), groups(rng, every(rng, 12), 3)],
    "nested beside crossed": lambda rng: [*nested(rng), groups(rng, every(rng, 7))],
    "a lattice": lambda rng: [lattice(rng, 12)],
    "slopes on a lattice, crossed": lambda rng: [lattice(rng, 6, 2), groups(rng, every(rng, 9))],
    "several levels in a row": lambda rng: [members(rng), groups(rng, every(rng, 40))],
}


def prior_of(rng, term):
    """And the dense covariance of its effects, level by level."""
    root, precision, links = (
        np.tril(rng.normal(size=(len(term.rows.z),) * 2)),
        np.eye(term.count),
        None,
    )
    if term.links is not None:
        values = -rng.random(term.links.shape[1])
        precision[tuple(term.links)] = precision[tuple(term.links[::-1])] = values
        precision += np.diag(1.1 - precision.sum(axis=1))
        logs = np.linalg.slogdet(precision)[1]
        links = LevelPrecision(precision.diagonal()[None], values[None], np.array([logs]))
    return EffectPrior(root[None], links), np.kron(np.linalg.inv(precision), root @ root.T)


def dense(design, count):
    by_level = sum(
        np.eye(count)[levels] * np.c_[shares]
        for levels, shares in zip(design.levels, design.shares[0], strict=True)
    )
    return (by_level[:, :, None] * design.z.T[:, None]).reshape(len(by_level), -1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_against_the_dense_covariance(layout):
    rng = np.random.default_rng(1)
    terms, x, weights = LAYOUTS[layout](rng), rng.normal(size=(2, ROWS)), rng.uniform(0.1, 3, ROWS)
    priors, covariances = zip(*(prior_of(rng, term) for term in terms), strict=True)
    z, prior = np.hstack([dense(term.rows, term.count) for term in terms]), block_diag(*covariances)
    marginal = z @ prior @ z.T + np.diag(1 / weights)
    gain = prior @ z.T @ np.linalg.inv(marginal)
    posterior = prior - gain @ z @ prior

    solver = SparseSolver(terms, x)
    solution = solver.solve(priors, weights[None])
    assert solution.gram[0] == pytest.approx(x @ np.linalg.solve(marginal, x.T))
    assert solution.log_determinant[0] == pytest.approx(np.linalg.slogdet(marginal * weights)[1])
    of_rows = np.einsum("qr,qr->r", solution.z[0], solution.own_covariances[0])
    assert of_rows == pytest.approx(np.diag(z @ posterior @ z.T))

    designs = [
        term.rows._replace(levels=term.rows.levels[:, rng.permutation(ROWS)]) for term in terms
    ]
    asked = np.hstack(
        [dense(design, term.count) for design, term in zip(designs, terms, strict=True)]
    )
    (sums,) = solution.conditionals([Sums(designs, x)])
    assert sums.variances[0] == pytest.approx(np.diag(asked @ posterior @ asked.T))
    assert sums.loadings[:, 0] == pytest.approx(x - x @ (asked @ gain).T)
    rows, slots = np.arange(ROWS), solver.slots(Sums(designs, x), priors, 1)
    paired = solution.row_covariances(
        slots, Pairs(ROWS * rows, ROWS * (rows + 1), np.tile(rows, ROWS))
    )
    assert paired[0] == pytest.approx((asked @ posterior @ z.T).ravel(), abs=1e-9)

    count, wanted = 20_000, [np.arange(0, term.count, 3) for term in terms]
    drawn = solution.draw(np.zeros((2, count)), np.ones(count), wanted, rng)
    kept = np.concatenate(
        [np.repeat(np.arange(term.count) % 3 == 0, len(term.rows.z)) for term in terms]
    )
    values, sds = (
        np.hstack([own.transpose(1, 2, 0).reshape(count, -1) for own in drawn]),
        np.diag(posterior)[kept] ** 0.5,
    )
    misses = (np.cov(values.T) - posterior[kept][:, kept]) / np.outer(sds, sds)
    assert np.abs(misses).max() < 5 * (2 / count) ** 0.5


def test_a_path_fills_in_next_to_nothing():
    count = 5000
    links = np.array([np.arange(count - 1), np.arange(1, count)])
    path = groups(np.random.default_rng(0), np.arange(count))._replace(links=links)
    assert SparseSolver([path], np.ones((1, count))).entries < 3.2 * count


def test_merged_cells_have_the_likelihood_of_their_rows():
    rng = np.random.default_rng(0)
    terms = [groups(rng, every(rng, 8, 2000), 2), groups(rng, rng.integers(5, size=2000))]
    columns, priors = rng.normal(size=(3, 2000)), tuple(prior_of(rng, term)[0] for term in terms)
    merged = merge_cells(terms, columns)
    assert merged[1].shape[1] <= 8 * 5 * 3 + 3
    few, all_rows = SparseSolver(*merged).solve(priors), SparseSolver(terms, columns).solve(priors)
    assert few.gram == pytest.approx(all_rows.gram)
    assert few.log_determinant == pytest.approx(all_rows.log_determinant)


def test_iteration_gives_no_other_variance_where_a_loading_is_exactly_zero():
    rng = np.random.default_rng(0)
    codes, z = every(rng, 30), np.array([np.ones(ROWS), rng.normal(1, size=ROWS)])
    terms = [groups(rng, every(rng, 70)), Effects(30, Design.of_groups(codes, z))]
    priors = EffectPrior(np.eye(1)[None]), EffectPrior(np.eye(2)[None])
    solution = IterativeSolver(terms, np.ones((1, ROWS)), seed=0).solve(priors)

    def variances(slope):
        designs = [terms[0].rows, Design.of_groups(codes, z * [[1], [slope]])]
        return solution.conditionals([Sums(designs, np.ones((1, ROWS)))])[0].variances

    assert variances(0) == pytest.approx(variances(1e-12))
