"""Every answer in every family: its invariances, its definition, and the checks on planted faults."""

import inspect

import numpy as np
import polars as pl
import pytest
from check_power import FAULTS
from questions import ANSWERS, CASES, META, PLAIN, Case, Written, by_hand, fitted, noisier_arm

import partialpool as pp

pytestmark = pytest.mark.filterwarnings("ignore::partialpool.ExtrapolationWarning")
NO_ANSWERS = "accuracy aic audit draws log_evidence log_likelihood notes plot population report sensitivity summary to_arviz"
CHECKS = "backtest check residuals"


def each_case(names=CASES):
    """A case's fits are made once, so its tests stay in one process."""
    cases = [pytest.param(Case(n), id=n, marks=pytest.mark.xdist_group(n)) for n in names]
    return pytest.mark.parametrize("case", cases)


def test_every_answer_is_registered():
    public = {name for name, _ in inspect.getmembers(pp.Fit) if name[0] != "_"}
    registered = {answer.method for answer in ANSWERS.values()}
    assert public - registered == {*NO_ANSWERS.split(), *CHECKS.split()}


def misses(case, numbers):
    """The answers whose `numbers`, a pair, differ by more than two runs of a few thousand draws would."""
    found = {}
    for name, answer in ANSWERS.items():
        if answer.applies(case) and (pair := numbers(answer)):
            ours, theirs = pair
            slack = answer.slack or 0.25 * (theirs[:, -1:] - theirs[:, :1]) / 3.92
            if ours.shape != theirs.shape or not (np.abs(ours - theirs) <= slack).all():
                found[name] = ours, theirs
    return found


def asked(answer, case, written, known={}):  # noqa: B006
    if (key := (answer, case, written)) not in known:
        known[key] = answer.ask(fitted(case, written), case, written) / answer.unit(written)
    return known[key]


@each_case()
def test_an_answer_is_its_definition_at_the_draws(case):
    def numbers(answer):
        return answer.hand and (asked(answer, case, PLAIN), answer.hand(by_hand(case)))

    assert not misses(case, numbers)


@each_case()
@pytest.mark.parametrize("change", ["labels, order and units", "weights for rows"])
def test_an_answer_does_not_change_with(change, case):
    written = Written(weighted=True)
    if change != "weights for rows":
        written = Written(relabelled=True, x_unit=3600, y_unit=1e-4 if case.has_unit else 1)
    assert not misses(case, lambda a: (asked(a, case, written), asked(a, case, PLAIN)))


def planted(case, groups=12, rows=40, **fault):
    return pp.fit(
        case.formula(), case.rows(groups, rows, **fault), family=case.family, tolerance=0.15
    )


WITH_CURVES = [name for name in CASES if not Case(name).conjugate]
WITH_NOISE = [
    name
    for name in WITH_CURVES
    if name != META
    and any(p.kind in ("spread", "excess", "shape") for p in Case(name).likelihood.own)
]


@each_case(WITH_CURVES)
def test_a_late_fall_fails_the_backtest_and_the_check(case):
    assert not planted(case).backtest("x").flagged
    fit = planted(case, shift=lambda data: -3.0 * (data["x"] > 0.6).to_numpy())
    assert "too high" in fit.backtest("x").notes[1]
    assert "curvature in x" in fit.check().flagged


@each_case()
def test_a_wild_group_fails_the_check(case):
    fit = planted(case, 24, 20, shift=lambda data: -4.5 * (data["g"] == 3).to_numpy())
    assert "exchangeable groups of g" in fit.check().flagged


@each_case(WITH_NOISE)
def test_a_noisier_arm_fails_the_check_and_its_remedy_clears_that(case):
    data = case.rows(12, 60, own=noisier_arm(case))
    found = pp.fit(case.formula(), data, family=case.family, tolerance=0.15).check()
    assert "noise along arm" in found.flagged
    remedy = next(note for note in found.notes if " ~ arm'" in note).split("'; ")[1].split("'")[0]
    mended = pp.fit(f"{case.formula()}; {remedy}", data, family=case.family, tolerance=0.15)
    assert "noise along arm" not in mended.check().flagged


def test_every_check_has_a_planted_fault():
    """test_trust.py plants each of them."""
    cases = map(Case, ["normal", "poisson", "negative-binomial"])
    names = pl.concat([planted(case, 20, 10).check().table for case in cases])["check"]
    starts = tuple(start for start, _ in FAULTS.values())
    assert [name for name in names if not name.startswith(starts)] == []
