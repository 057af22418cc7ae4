"""Runs partialpool beside its peers and prints ratios: run.py [WORD ...] picks rows by their text."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
NAMES = {
    "pymc_process": "PyMC with nutpie",
    "nutpie_collapsed_means": "nutpie, groups integrated out",
    "bambi_nutpie": "Bambi with nutpie",
    "pymare": "PyMARE",
    "glmmtmb": "glmmTMB",
    "gpboost": "GPBoost",
    "mixedlm_rs": "mixedlm-rs",
}


@cache
def measure(contestant, workload):
    if contestant in ("lme4", "glmmtmb") and not shutil.which("Rscript"):
        return None
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, HERE / "measure.py", contestant, workload]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{contestant} on {workload} failed:\n{done.stderr[-800:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def faster(workload, peer, target, ours="ours", peer_workload=None, name=None):
    """The peer's time over ours should be at least `target`."""

    def row():
        mine, theirs = measure(ours, workload), measure(peer, peer_workload or workload)
        against = name or NAMES.get(peer, peer.split("_")[0])
        if not mine or not theirs:
            return "", against, "not run", "", None
        ratio = theirs["seconds"] / mine["seconds"]
        shown = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
        goal = f"{round(target, 3):,g}x" if target else ""
        met = ratio >= target if target else None
        return (
            f"{mine['seconds']:.3g} s",
            f"{against}, {theirs['seconds']:.3g} s",
            f"{shown}x",
            goal,
            met,
        )

    return row


def answer(workload, call):
    """An answer should take at most 3 times the fit with its group table, or a tenth of a second."""

    def row():
        mine, fit = measure(f"our_answer({call!r})", workload), measure("ours", workload)
        if not mine or not fit:
            return call, "its fit", "not run", "", None
        fits = mine["seconds"] / fit["seconds"]
        return (
            f"{call}, {mine['seconds']:.3g} s",
            f"its fit, {fit['seconds']:.3g} s",
            f"{fits:.2g} fits",
            "3 fits or 0.1 s",
            fits <= 3 or mine["seconds"] <= 0.1,
        )

    return row


def memory(workload, most, ours="ours"):
    def row():
        mine = measure(ours, workload)
        peak = mine["bytes"] / 1e9
        return (
            f"{mine['seconds']:.3g} s",
            "peak memory",
            f"{peak:.2f} GB",
            f"under {most} GB",
            peak < most,
        )

    return row


def growth(small, large, key):
    def row():
        ratio = measure("ours", large)[key] / measure("ours", small)[key]
        what = "time" if key == "seconds" else "memory"
        return (
            "",
            f"{what} at a tenth of the groups",
            f"{ratio:.2g} times more",
            "at most 12",
            ratio <= 12,
        )

    return row


def centering(strong):
    """Auto's ESS per gradient over that of the better fixed form."""

    def row():
        found = measure("ess_per_gradient", f"funnel_data({strong})")["result"]
        ratio = found["auto"] / max(found["centered"], found["noncentered"])
        fixed = f"centered {found['centered']:.2g}, non-centered {found['noncentered']:.2g}"
        target = 1 if 0 < strong < 1 else 0.8
        return f"{found['auto']:.2g}", fixed, f"{ratio:.2f}x", f"{target}x", ratio >= target

    return row


def report(workload):
    def row():
        seconds, size = measure("our_report", workload)["result"]
        met = seconds < 20 and size < 5
        return f"{seconds:.3g} s", "its size", f"{size:.1f} MB", "under 20 s and 5 MB", met

    return row


def alone(workload, contestant="ours"):
    return lambda: (f"{measure(contestant, workload)['seconds']:.3g} s", "", "", "", None)


def compiling(workload):
    return alone("schools()", f"compiling({workload!r})")


MILLION, TENTH = "means(10**6)", "means(10**5)"
SHOPS = "proportions(10**6)"
ROWS = {
    "eight schools, whole process": [faster("schools()", "pymc_process", 5, "our_process")],
    "eight schools, warm": [faster("schools()", "nutpie_means", 5)],
    "rat tumours, warm": [faster("rats()", "nutpie_rats", 5)],
    "100,000 normal means": [
        faster(TENTH, "nutpie_means", 1000),
        faster(TENTH, "nutpie_collapsed_means", 50),
    ],
    "1,000,000 normal means": [
        faster(MILLION, "pymare", 1),
        memory(MILLION, 1),
        growth(TENTH, MILLION, "seconds"),
        growth(TENTH, MILLION, "bytes"),
    ],
    "1,000,000 beta-binomial groups": [
        faster(SHOPS, "ours", 0.1, peer_workload=MILLION, name="our normal means"),
        memory(SHOPS, 1),
        growth("proportions(10**5)", SHOPS, "seconds"),
        growth("proportions(10**5)", SHOPS, "bytes"),
    ],
    "sleepstudy, warm": [
        faster("sleepstudy()", "bambi_nutpie", 3),
        faster("sleepstudy()", "lme4", None),
        faster("sleepstudy()", "glmm", None),
    ],
    "slopes, 10,000 x 10": [
        faster("slopes(10**4)", "nutpie_slopes", 150),
        faster("slopes(10**4)", "lme4", 5),
        faster("slopes(10**4)", "mixedlm", 1),
        faster("slopes(10**4)", "glmm", None),
    ],
    "slopes, 100,000 x 10": [
        faster("slopes(10**5)", "mixedlm", 1),
        faster("slopes(10**5)", "mixedlm_rs", None),
        memory("slopes(10**5)", 1),
    ],
    "nested, 1,000 x 100 x 5": [faster("nested()", "lme4", 1), faster("nested()", "glmm", None)],
    "nested slopes, Chem97": [faster("chemistry()", "lme4", None)],
    "crossed, InstEval": [
        faster("crossed()", "lme4", 2),
        faster("crossed()", "gpboost", None),
        faster("crossed()", "glmm", None),
    ],
    "ratings, a million rows": [faster("ratings()", "gpboost", 1), memory("ratings()", 2)],
    "ratings, a million binary rows": [
        faster("ratings(True)", "gpboost", 0.5),
        memory("ratings(True)", 2),
    ],
    "cbpp, warm": [faster("cbpp()", "nutpie_logistic", 2)],
    "logistic, 1,000 x 20": [
        faster("logistic(1000)", "nutpie_logistic", 50),
        faster("logistic(1000)", "lme4", 2),
        faster("logistic(1000)", "mixedlm", 0.5),
    ],
    "logistic, 10,000 x 20": [faster("logistic(10**4)", "mixedlm", 0.5)],
    "logistic, 10,000 rows, 30 covariates": [
        faster("wide_logistic()", "glmmtmb", 4),
        faster("wide_logistic()", "glmm", None),
    ],
    "logistic, crossed, VerbAgg": [
        faster("verbagg()", "glmmtmb", 2),
        faster("verbagg()", "glmm", None),
    ],
    "Poisson, grouse ticks": [faster("ticks()", "glmmtmb", None), faster("ticks()", "glmm", None)],
    "logistic, crossed, InstEval": [faster("crossed_binary()", "gpboost", 1 / 3)],
    "Poisson, nested, 1,000 x 20 x 5": [
        faster("nested_counts(1000)", "glmmtmb", 1),
        growth("nested_counts(100)", "nested_counts(1000)", "seconds"),
        growth("nested_counts(100)", "nested_counts(1000)", "bytes"),
    ],
    "negative binomial, 100,000 x 10": [
        faster("overdispersed(10**5)", "glmm", 1),
        faster("overdispersed(10**5)", "glmmtmb", 1),
        growth("overdispersed(10**4)", "overdispersed(10**5)", "seconds"),
    ],
    "1,000,000 binomial groups": [
        faster(
            "proportions(10**6, 'binomial')",
            "ours",
            1 / 3,
            peer_workload=SHOPS,
            name="our beta-binomial",
        )
    ],
    "knee, 48 cells with their lives": [faster("cells(48)", "nutpie_knee", 10, "our_lives")],
    "knee, 5,000 cells": [growth("cells(500)", "cells(5000)", "seconds")],
    "an average over a million rows": [
        faster("poll(5000)", "ours", 1 / 10, "our_average", name="its fit")
    ],
    "an effect over a million rows": [
        faster("poll(5000)", "ours", 1 / 10, "our_effect", name="its fit"),
        memory("poll(5000)", 1, "our_effect"),
    ],
    "a lift over 500,000 shops": [
        faster("ab_test(500_000)", "ours", 1 / 10, "our_lift", name="its fit"),
        memory("ab_test(500_000)", 2, "our_lift"),
    ],
    "answers, 3,000 normal means": [
        answer("means(3000)", call) for call in ("rank()", "contrast(0, 1)")
    ],
    "answers, 1,000,000 normal means": [
        answer(MILLION, call)
        for call in ("contrast(0, 1)", "probability(above=0)", "heterogeneity()")
    ],
    "answers, 3,000 slopes": [
        answer("slopes(3000)", call) for call in ("crossing('x', 5)", "life('x', 5)")
    ],
    "answers, 50,000 rows of ar1": [
        answer("paths(1000)", call) for call in ("crossing('t', 4)", "life('t', 4)", "effect('t')")
    ],
    "answers, 10,000 Weibull lives": [answer("lives(1000)", "life()")],
    "ESS per gradient, weak data": [centering(0)],
    "ESS per gradient, strong data": [centering(1)],
    "ESS per gradient, half and half": [centering(0.5)],
    "a study of 500 data sets, against one fit": [
        faster("twelve_cells()", "pymc_process", 1, "our_study")
    ],
    "100,000,000 rows from Parquet": [
        faster("parquet_files()", "polars_sum", 1 / 5, name="a bare Polars group-by sum"),
        memory("parquet_files()", 3),
    ],
    "10,000,000 normal means": [memory("means(10**7)", 6)],
    "report, a million normal means": [report(MILLION)],
    "report, a million beta-binomial groups": [report(SHOPS)],
    "sleepstudy, per-group noise": [alone("sleepstudy(noise='per-group')")],
    "sleepstudy, Student-t effects": [alone("sleepstudy(effects='student_t(4)')")],
    "first run's compile time, logistic": [compiling("logistic(20)")],
    "first run's compile time, eight schools": [compiling("schools()")],
}


def main(words):
    print("| work | ours | against | ratio | target | met |\n" + "| --- " * 6 + "|")
    for work, rows in ROWS.items():
        for row in rows if not words or any(word in work for word in words) else ():
            *cells, met = row()
            verdict = "" if met is None else "yes" if met else "NO"
            print("| " + " | ".join([work, *cells, verdict]) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
