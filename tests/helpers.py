from pathlib import Path

import numpy as np
import polars as pl

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
SUMMARY = ["mean", "sd", "lower", "median", "upper"]


def example(name):
    return pl.read_csv(EXAMPLES / f"{name}.csv")


def by(table, key):
    return {row[key]: row for row in table.to_dicts()}


def grouped(**groups):
    """Columns g and y from lists of values by group."""
    return {
        "g": [name for name, values in groups.items() for _ in values],
        "y": [value for values in groups.values() for value in values],
    }


def assert_same(found, expected, within=0.02):
    """Two tables agree, in posterior SDs. Each may be off by the tolerance."""
    unit = (expected["upper"] - expected["lower"]).to_numpy()[:, None] / 3.92
    a, b = found.select(SUMMARY).to_numpy(), expected.select(SUMMARY).to_numpy()
    assert a.shape == b.shape
    assert np.all(np.isclose(a, b, rtol=1e-12, atol=within * unit))


def noted(fit, *words):
    return any(all(word in note for word in words) for note in fit.notes)


def holds(table, truth):
    """Whether each row's interval holds its true value."""
    return (table["lower"].to_numpy() <= truth) & (table["upper"].to_numpy() >= truth)


def of_draws(values):
    """The summary of draws along the first axis."""
    rows = [values.mean(0), values.std(0), *np.quantile(values, [0.025, 0.5, 0.975], axis=0)]
    return pl.DataFrame(np.reshape(rows, (5, -1)).T, SUMMARY, orient="row")
