"""Each contestant takes a workload and returns the function to time.

A function that returns a float has timed itself.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHAINS, DRAWS = 4, 1000


def ours(formula, data, options):
    import partialpool as pp

    return lambda: pp.fit(formula, data, **options).groups()


def ess_per_gradient(formula, data, options):
    """The median of three seeds."""
    import polars as pl

    import partialpool as pp

    tables = pl.concat([pp.funnel(formula, data, seed=seed, **options).table for seed in range(3)])
    return dict(tables.group_by("parameterization").agg(pl.median("ess_per_gradient")).rows())


def our_report(formula, data, options):
    """Its time and size, on a fit that has been asked nothing yet."""
    import partialpool as pp

    fit = pp.fit(formula, data, **options)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        fit.report(path := Path(folder) / "report.html")
        return [time.perf_counter() - start, path.stat().st_size / 1e6]


def _frame(data):
    import pandas as pd

    return pd.DataFrame(data)


def _sampling_alone(model):
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    return lambda: nutpie.sample(compiled, chains=CHAINS, draws=DRAWS, seed=1, progress_bar=False)


def _means_model(data, collapsed=False):
    import pymc as pm

    with pm.Model() as model:
        mean, sd = pm.Normal("mean", 0, 5), pm.HalfCauchy("sd", 5)
        if collapsed:
            pm.Normal("y", mean, pm.math.sqrt(sd**2 + data["se"] ** 2), observed=data["y"])
        else:
            effects = pm.Normal("effects", shape=len(data["y"]))
            pm.Normal("y", mean + sd * effects, data["se"], observed=data["y"])
    return model


def nutpie_means(formula, data, options):
    return _sampling_alone(_means_model(data))


def nutpie_collapsed_means(formula, data, options):
    return _sampling_alone(_means_model(data, collapsed=True))


def nutpie_rats(formula, data, options):
    import pymc as pm

    with pm.Model() as model:
        mean, dispersion = pm.Uniform("mean"), pm.HalfFlat("dispersion")
        shapes = mean / dispersion**2, (1 - mean) / dispersion**2
        proportion = pm.Beta("proportion", *shapes, shape=len(data["k"]))
        pm.Binomial("k", data["n"], proportion, observed=data["k"])
    return _sampling_alone(model)


def nutpie_slopes(formula, data, options):
    import pymc as pm

    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfStudentT.dist(3, 2.5))
        standard = pm.Normal("standard", shape=(int(data["g"].max()) + 1, 2))
        own = (pm.Normal("beta", 0, 10, shape=2) + standard @ root.T)[data["g"]]
        sigma = pm.HalfStudentT("sigma", 3, 2.5)
        pm.Normal("y", own[:, 0] + own[:, 1] * data["x"], sigma, observed=data["y"])
    return _sampling_alone(model)


def nutpie_logistic(formula, data, options):
    import pymc as pm

    slopes = [data["x"]] if "x" in data else [data["period"] == level for level in (2, 3, 4)]
    x, g = np.column_stack([np.ones(len(data["g"])), *slopes]), data["g"] - data["g"].min()
    with pm.Model() as model:
        effects = pm.HalfNormal("sd", 1) * pm.Normal("effects", shape=int(g.max()) + 1)
        linear = x @ pm.Normal("beta", 0, 5, shape=x.shape[1]) + effects[g]
        pm.Binomial("y", data.get("n", 1), logit_p=linear, observed=data.get("k", data.get("y")))
    return _sampling_alone(model)


def our_lives(formula, data, options):
    import partialpool as pp

    return lambda: pp.fit(formula, data, **options).crossing("t", 0.8, relative=True)


def our_answer(call):
    """`call` is the text of a method of the fit, such as "rank()"."""

    def contestant(formula, data, options):
        import partialpool as pp

        fit = pp.fit(formula, data, **options)
        return lambda: eval(f"fit.{call}", {"fit": fit})

    return contestant


def _fit_and_census(formula, data, options):
    """A million rows, of which no two are alike."""
    import partialpool as pp

    rng = np.random.default_rng(0)
    rows = {name: rng.choice(column, 10**6) for name, column in data.items()}
    return pp.fit(formula, data, **options), rows | {"x": rng.normal(size=10**6)}


def our_average(*work):
    fit, rows = _fit_and_census(*work)
    return lambda: fit.average(rows, by="state")


def our_effect(*work):
    fit, rows = _fit_and_census(*work)
    return lambda: fit.effect("x", rows=rows, by="state")


def our_lift(formula, data, options):
    import partialpool as pp

    fit = pp.fit(formula, data, **options)
    return lambda: fit.effect("arm")


def nutpie_knee(formula, data, options):
    """Our priors, on responses in their SDs and times in their largest."""
    import pymc as pm

    y, t, g = data["y"] / data["y"].std(), data["t"] / data["t"].max(), data["g"]
    slope = np.polyfit(t, y, 1)[0]
    with pm.Model() as model:
        sds = pm.HalfNormal.dist([2.5, 5, 0.3])
        root, _, _ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=sds)
        own = (pm.Normal("standard", shape=(int(g.max()) + 1, 3)) @ root.T)[g]
        level = pm.Normal("level", y[t == 0].mean(), 5) + own[:, 0]
        fade = pm.Normal("fade", 0, 2.5 * max(2, -slope)) + own[:, 1]
        knee = pm.LogNormal("knee", 0, 0.9) + own[:, 2]
        power, width = (
            pm.LogNormal("power", np.log(0.8), 0.4),
            pm.Gamma("width", 2, 2 / 0.07),
        )
        drop = pm.LogNormal("drop", np.log(-3.5 * slope), 0.9) - 0.5 * slope
        mean = (
            level
            + fade * (t + 1e-12) ** power
            - drop * width * pm.math.log1pexp((t - knee) / width)
        )
        pm.Normal("y", mean, pm.HalfStudentT("sigma", 3, 2.5), observed=y)
    return _sampling_alone(model)


def bambi_nutpie(formula, data, options):
    import bambi

    model = bambi.Model(formula, _frame(data), categorical="g")
    model.build()
    return _sampling_alone(model.backend.model)


def polars_sum(formula, data, options):
    import polars as pl

    return lambda: (
        pl.scan_parquet(data).group_by("g").agg(pl.sum("x", "y")).collect(engine="streaming")
    )


def pymare(formula, data, options):
    from pymare.estimators import VarianceBasedLikelihoodEstimator

    y, v = data["y"][:, None], data["se"][:, None] ** 2
    return lambda: VarianceBasedLikelihoodEstimator(method="REML").fit(y=y, v=v, X=np.ones_like(y))


def mixedlm(formula, data, options):
    import mixedlm

    frame = _frame(data)
    if options.get("family") == "binomial":
        return lambda: mixedlm.glmer(formula, frame, family=mixedlm.families.Binomial())
    return lambda: mixedlm.lmer(formula, frame)


def mixedlm_rs(formula, data, options):
    import mixedlm_rs

    frame = _frame(data)
    return lambda: mixedlm_rs.mixedlm("y ~ x", frame, groups=frame["g"], re_formula="~x").fit()


def lme4(formula, data, options):
    family = options.get("family")
    call = f"glmer({formula}, d, family={family})" if family else f"lmer({formula}, d)"
    return _in_r("lme4", "lmer", call, data)


def glmmtmb(formula, data, options):
    return _in_r("glmmTMB", "glmmTMB", f"glmmTMB({formula}, d, family={options['family']})", data)


def gpboost(formula, data, options):
    """For two crossed intercepts."""
    from gpboost import GPModel

    groups, ones = np.column_stack([data["s"], data["d"]]), np.ones((len(data["y"]), 1))
    likelihood = "bernoulli_logit" if options else "gaussian"
    return lambda: GPModel(group_data=groups, likelihood=likelihood).fit(data["y"], ones)


def glmm(formula, data, options):
    import glmm

    family = options.get("family", "gaussian").replace("nbinom2", "negativebinomial")
    return lambda: glmm.fit(data, formula, family=family)


def _in_r(package, warm_up, call, data):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            _frame(data).to_csv(Path(folder) / "d.csv", index=False)
            script = (
                f"suppressMessages(library({package})); d <- read.csv('d.csv');"
                "for (g in intersect(names(d), c('batch', 'cell'))) d[[g]] <- factor(d[[g]]);"
                f"invisible({warm_up}(Reaction ~ (1 | Subject), lme4::sleepstudy));"
                f"cat(system.time({call})[['elapsed']])"
            )
            done = subprocess.run(
                ["Rscript", "-e", script], cwd=folder, capture_output=True, check=True
            )
        return float(done.stdout)

    return run


def _process(contestant, workload, **environment):
    script = f"import contestants as c, workloads as w; c.{contestant}(*w.{workload})()"
    return lambda: subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        check=True,
    )


def our_process(*_):
    return _process("ours", "schools()")


def our_study(*_):
    """A whole process, as it starts workers."""
    return _process("study", "twelve_cells()")


def study(formula, data, options):
    import partialpool as pp

    design, truth = {"se": data["se"], "g": data["g"]}, {"Intercept": -0.4, "sd": 0.05}
    return lambda: pp.study(formula, design, truth, replicates=500, **options)


def pymc_process(formula, data, options):
    run = _process("nutpie_means", "schools()" if len(data["g"]) == 8 else "twelve_cells()")
    run()  # fills its compile cache
    return run


def compiling(workload):
    """A whole process with an empty compile cache, less the same with a full one."""

    def run():
        with tempfile.TemporaryDirectory() as folder:
            clock = [time.perf_counter()]
            for _ in range(2):
                _process("ours", workload, NUMBA_CACHE_DIR=folder)()
                clock.append(time.perf_counter())
        return max(0.0, 2 * clock[1] - clock[0] - clock[2])

    return lambda *_: run
