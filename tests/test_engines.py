"""Each engine reduces the data itself, and gives the answer of the fit in memory."""

import datetime
import os
import pickle
import sys

import duckdb
import numpy as np
import polars as pl
import pytest
from helpers import assert_same, noted

import partialpool as pp
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.request import make_request

rng = np.random.default_rng(0)
g, x = np.repeat(np.arange(30), 12), rng.integers(0, 60_000, 360)
n = rng.integers(1, 9, 360)
DATA = pl.DataFrame(
    {
        "cell.id": [f" c{j}" for j in g],
        "g": g,
        "h": rng.integers(4, size=360),
        "kind": rng.choice(["hot", "cold"], 360),
        "t": 1_000_000_000 + x,
        "x": x,
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(int(i // 600)) for i in x],
        "y": 1e9
        + rng.normal(size=30)[g]
        + x * rng.normal(1e-4, 2e-5, 30)[g]
        + rng.normal(size=360),
        "wide": 1e6 * rng.normal(size=30)[g] + 10.0 * x + rng.normal(size=360),
        "k": rng.binomial(n, rng.beta(2, 3, 30)[g]),
        "n": n,
        "gaps": np.where(np.arange(360) % 50 == 0, np.nan, rng.normal(size=360)),
    }
).cast(dict.fromkeys(["g", "h", "t", "x", "k", "n"], pl.Int32))
MOMENT = pl.col("day").cast(pl.Datetime("us")) + pl.duration(minutes="x")
DATA = DATA.with_columns(
    written=MOMENT.dt.to_string("%d.%m.%Y %I:%M %p +01:00"),
    zoned=MOMENT.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Seoul"),
    elapsed=pl.format("{} days 0{}:30:00", "h", "n"),
    german=pl.format("{},5", "x"),
    mark=pl.when(pl.col("n") > 6).then(pl.lit("Right")).otherwise(pl.lit("none")),
    grade=pl.col("k").clip(0, 2).replace_strict({0: "poor", 1: "fair", 2: "good"}),
)
MODELS = [
    ("y ~ t + (t | cell.id)", {"method": "reml"}),
    ("y ~ scale(x) * kind + I(x * x) + (1 | g)", {}),
    ("wide ~ x + (1 | g)", {}),
    ("y | se(sqrt(n)) ~ day + (1 | g) + (1 | h)", {}),
    ("y ~ zoned + elapsed + log10(german) + (1 | day)", {}),
    ("y ~ poly(x, 2) + I(kind == 'hot' & n > 2) + pmax(sin(pi * x / 9), 0) + (1 | g)", {}),
    ("k | trials(n) ~ (1 | g)", {"family": "beta-binomial"}),
    ("kind ~ log1p(x) + (1 | g)", {"family": "binomial", "method": "ml"}),
    ("I(x + 1) | weights(h / 2) ~ log(n) + (1 | g)", {"family": "lognormal"}),
    ("I(x + 1) | cens(mark) + weights(h) ~ (1 | g)", {"family": "weibull"}),
    ("k | exposure(n) ~ (1 | g); dispersion ~ kind", {"family": "negative-binomial"}),
    ("k | trials(n) + weights(h) ~ kind + (1 | g)", {}),
    ('ordered(grade, levels = c("poor", "fair", "good")) ~ kind + (1 | g)', {}),
]
cluster = pytest.mark.cluster


@pytest.fixture(
    scope="module",
    params=[
        "glob",
        "duckdb",
        pytest.param("dask", marks=[cluster, pytest.mark.xdist_group("dask")]),
        pytest.param("spark", marks=[cluster, pytest.mark.xdist_group("spark")]),
    ],
)
def frame(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for i, part in enumerate(DATA.sample(fraction=1, shuffle=True, seed=0).iter_slices(100)):
        part.write_parquet(folder / f"{i}.parquet")
    pattern = str(folder / "*.parquet")
    if request.param == "glob":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("partialpool.data.read.parquet.IN_MEMORY_ROWS", 0)
            yield pattern
    elif request.param == "duckdb":
        connection = duckdb.connect()
        connection.execute("SET TimeZone = 'America/New_York'")
        yield connection.read_parquet(pattern)
    elif request.param == "dask":
        import dask.dataframe
        from distributed import Client, LocalCluster

        workers = {"n_workers": 2, "threads_per_worker": 1, "processes": True}
        with (
            LocalCluster(host="127.0.0.1", dashboard_address=None, **workers) as local,
            Client(local),
        ):
            yield dask.dataframe.read_parquet(pattern).astype({"day": "datetime64[us]"})
    else:
        os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        from pyspark.sql import SparkSession

        builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
        for key in ("spark.driver.host", "spark.driver.bindAddress"):
            builder = builder.config(key, "127.0.0.1")
        builder = builder.config("spark.sql.warehouse.dir", str(folder.parent / "warehouse"))
        spark = builder.config("spark.sql.shuffle.partitions", "2").getOrCreate()
        yield spark.read.parquet(str(folder))
        spark.stop()


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_the_same_answer(frame, formula, options):
    fit, expected = (pp.fit(formula, data, **options) for data in (frame, DATA))
    fit = pickle.loads(pickle.dumps(fit))
    assert fit.groups().select("group", "n").equals(expected.groups().select("group", "n"))
    assert_same(fit.groups(), expected.groups(), 0.002)
    np.testing.assert_allclose(
        fit.population()["median"], expected.population()["median"], rtol=1e-4
    )
    assert fit.log_evidence == pytest.approx(expected.log_evidence, abs=1e-4)


def test_dates_as_text(frame):
    request = make_request("k ~ written", family="poisson")
    found, expected = (np.sort(reduce(request, data).linear.x[1]) for data in (frame, DATA))
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_missing_and_impossible_values(frame):
    with pytest.warns(pp.DataWarning, match="8 rows"):
        fit = pp.fit("gaps ~ (1 | g)", frame)
    assert_same(fit.groups(), pp.fit("gaps ~ (1 | g)", DATA.drop_nans()).groups(), 0.002)
    with pytest.raises(pp.InputError, match="more successes than trials"):
        pp.fit("n | trials(k) ~ (1 | g)", frame)
    with pytest.raises(pp.InputError, match="undefined"):
        pp.fit("y ~ log(k) + (1 | g)", frame)


def test_checks_get_their_rows_from_a_second_pass(frame, monkeypatch):
    monkeypatch.setattr("partialpool.data.reduce.compress.SAMPLE_ROWS", 200)
    assert noted(pp.fit("I(x * x / 1e8 + k) ~ x + (1 | g)", frame), "curve")


def test_rows_that_would_not_fit_are_refused(frame, monkeypatch):
    monkeypatch.setenv("PARTIALPOOL_MEMORY_GB", "5e-5")
    with pytest.raises(pp.InputError, match=r"about 3\d\d distinct rows.*GB"):
        pp.fit("k | trials(n) ~ x + (1 | g)", frame)
    assert len(pp.fit("y ~ x + (1 | g)", frame).groups()) == 30


def test_rows_sorted_by_time_are_sampled_throughout(monkeypatch):
    monkeypatch.setattr("partialpool.data.reduce.compress.SAMPLE_ROWS", 200)
    rng, time = np.random.default_rng(0), np.repeat(np.arange(3000.0), 4)
    y = rng.normal(0.01 * time + 0.01 * np.maximum(time - 2000, 0))
    data = pl.DataFrame({"y": y, "time": time, "g": np.arange(12_000) % 4})
    lazy, eager = (pp.fit("y ~ time + (1 | g)", rows) for rows in (data.lazy(), data))
    assert noted(lazy, "curve")
    columns = ["median", "horizon", "last_observed"]
    found, expected = (fit.crossing("time", 60)[columns].to_numpy() for fit in (lazy, eager))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_each_engine_thins_large_groups(frame, monkeypatch):
    monkeypatch.setattr("partialpool.data.reduce.compress.SAMPLE_ROWS", 40)
    sampled = pp.fit("wide ~ x + (1 | g)", frame)._result.engine.data.observed
    assert abs(len(sampled.y) - 160) < 4 * (360 * 0.25) ** 0.5
