import formulaic
import mpmath
import numpy as np
import pandas as pd
import pytest

import partialpool as pp
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.request import make_request

rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": rng.normal(size=60),
        "x": rng.uniform(1, 3, 60),
        "w": rng.normal(size=60),
        "a": np.tile(["u", "t", "v"], 20),
        "b": np.tile(["p", "q"], 30),
        "k": np.repeat([10, 2, 1], 20),
        "g": np.repeat(np.arange(6), 10),
        "h": np.tile(np.arange(5), 12),
    }
)


def reduced(formula, data=DATA):
    return reduce(make_request(formula), data)


def names(formula, data=DATA):
    return [column.name for column in reduced(formula, data).design.fixed]


@pytest.mark.parametrize(
    "terms",
    [
        *("x + w", "x * w", "x * a", "a * b", "a * b * x", "x:a", "a / x", "a / b", "0 + a"),
        *("a + b - 1", "0 + a:b", "x * w - x:w", "(x + w + a)**2", "(x + w):a", "C(k) * x"),
        *(
            "log(x) + exp(w)",
            "I(x**2) + I(-x / (1 + w * w))",
            "center(x) + scale(w)",
            "1",
            "poly(x, 3) * b",
            "-1 + x",
        ),
    ],
)
def test_columns_are_those_of_formulaic(terms):
    expected = formulaic.model_matrix(terms, DATA).to_numpy().T
    found = reduced(f"y ~ {terms} + (1 | g)").linear.x
    assert found.shape == expected.shape
    for column in expected:
        assert np.isclose(found, column, atol=1e-12).all(axis=1).any()


def test_functions_and_powers():
    x = DATA["x"].to_numpy()
    found = reduced("y ~ 0 + sqrt(x) + log1p(x * 1e-12) + I(-x^2) + I(2^x^2) + I(x - 1 - x/2/4)")
    expected = [np.sqrt(x), np.log1p(x * 1e-12), -(x**2), 2 ** (x**2), x - 1 - x / 8]
    np.testing.assert_allclose(found.linear.x, expected, rtol=1e-13, atol=0)


def test_the_functions_of_r():
    x, w = DATA["x"].to_numpy(), DATA["w"].to_numpy()
    expected = {
        "log10(x)": np.log10(x),
        "log2(x + 1)": np.log2(x + 1),
        "log(x + 2, base = 3)": np.log(x + 2) / np.log(3),
        "abs(w)": abs(w),
        "sin(2 * pi * x)": np.sin(2 * np.pi * x),
        "cos(w)": np.cos(w),
        "pmin(x, 2, w + 2)": np.minimum(np.minimum(x, 2), w + 2),
        "pmax(w, 0)": np.maximum(w, 0),
        "as.numeric(x > 2 & w <= 0 | k == 10)": (x > 2) & (w <= 0) | (DATA["k"] == 10),
        "I(x * (a != 'u'))": x * (DATA["a"] != "u"),
        "scale(w, scale = FALSE)": w - w.mean(),
    }
    found = reduced(f"y ~ 0 + {' + '.join(expected)}").linear.x
    np.testing.assert_allclose(found, np.array(list(expected.values()), float), atol=1e-12)


def test_new_rows_keep_the_fitted_polynomial():
    new = {"x": [0.5, 4.0], "g": [1, 2]}
    orthogonal, raw = (
        pp.fit(f"y ~ poly(x, 3{more}) + (1 | g)", DATA) for more in ("", ", raw = TRUE")
    )
    np.testing.assert_allclose(
        orthogonal.predict(new)["upper"], raw.predict(new)["upper"], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("term", "levels"),
    [
        ("as.factor(a)", "uv"),
        ("factor(a, ref = 'u')", "tv"),
        ("relevel(factor(a), 'v')", "tu"),
        ("factor(a, levels = c('v', 'u', 't'))", "ut"),
    ],
)
def test_the_base_level(term, levels):
    assert names(f"y ~ {term}") == ["Intercept", *(f"a[{level}]" for level in levels)]


@pytest.mark.parametrize(
    ("terms", "intercept"), [("(x + w - 1)^2", 0), ("x * (w + 0)", 0), ("x + w - (w - 1)", 1)]
)
def test_the_intercept_inside_parentheses(terms, intercept):
    assert ("Intercept" in names(f"y ~ {terms}")) == intercept


@pytest.mark.parametrize("terms", ["a * b", "0 + a:b", "a * b * x"])
@pytest.mark.parametrize("empty", [("t", "p"), ("v", "q")])
def test_an_empty_cell_is_dropped_and_never_predicted(terms, empty):
    data = DATA[(DATA["a"] != empty[0]) | (DATA["b"] != empty[1])]
    fit = pp.fit(f"y ~ {terms}", data)
    columns = formulaic.model_matrix(terms, data).to_numpy()
    expected = columns @ np.linalg.lstsq(columns, data["y"])[0]
    np.testing.assert_allclose(fit.predict(data)["median"], expected, atol=1e-6)
    assert any("never occur" in note for note in fit.notes)
    with pytest.raises(pp.InputError, match="never saw"):
        fit.predict({"a": [empty[0]], "b": [empty[1]], "x": [1]})


@pytest.mark.parametrize(
    ("formula", "absent"),
    [("y ~ x + * w", "backticks"), ("y ~ tan(x)", "Did you"), ("y ~ x2", "Did you")],
)
def test_no_advice_that_misses_the_cause(formula, absent):
    with pytest.raises(pp.InputError) as caught:
        pp.fit(formula, DATA.rename(columns={"w": "x1"}))
    assert absent not in str(caught.value)


def test_names():
    assert names("y ~ x * b") == ["Intercept", "x", "b[q]", "x:b[q]"]
    assert names("y ~ factor(k) + I(x**2)") == ["Intercept", "k[2]", "k[10]", "I(x^2)"]
    odd = DATA.rename(columns={"x": "sigma", "w": "my w", "b": "온도", "y": "y.1"})
    assert names("y.1 ~ sigma + `my w` + 온도", odd) == ["Intercept", "`sigma`", "my w", "온도[q]"]


def test_a_lone_interaction_of_categories_spans_its_cells():
    assert np.linalg.matrix_rank(reduced("y ~ a:b").linear.x) == len(names("y ~ a:b")) == 6


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("(x | g)", [("g", [["Intercept", "x"]])]),
        ("(x || g)", [("g", [["Intercept"], ["x"]])]),
        ("(1 | g) + (0 + x | g)", [("g", [["Intercept"], ["x"]])]),
        ("(x - 1 | g)", [("g", [["x"]])]),
        ("(b | g)", [("g", [["Intercept", "b[q]"]])]),
        ("(1 | k/g/b)", [(name, [["Intercept"]]) for name in ("k", "k:g", "k:g:b")]),
        ("(1 | g) + (1 | h)", [("g", [["Intercept"]]), ("h", [["Intercept"]])]),
    ],
)
def test_group_terms(term, expected):
    effects = reduced(f"y ~ {term}").design.effects
    assert [
        (e.name, [[c.name for c in e.columns[b]] for b in e.blocks]) for e in effects
    ] == expected


def test_an_offset_is_taken_from_the_response():
    with_offset = pp.fit("y ~ x + offset(2 * w) + (1 | g)", DATA).population()
    by_hand = pp.fit("I(y - 2 * w) ~ x + (1 | g)", DATA).population()
    np.testing.assert_allclose(with_offset["mean"], by_hand["mean"], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ __import__('os').system('true')", "character 21"),
        ("y ~ log(x) + 1 | g", "parentheses"),
        ("y ~ poly(k, 3)", "too few distinct"),
        ("y ~ factor(a, ref = 'z')", "no level 'z'"),
        ("y ~ factor(a, levels = c('u', 'v'))", "also has 't'"),
        ("y ~ I(a == 'z')", "never 'z'"),
        ("y ~ log(x, bas = 2)", "takes 'x', 'base'"),
        ("y ~ x w", "backticks"),
        ("y ~ 'x'", "as a term"),
        ("y ~ eval(x)", "function 'eval'"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y + x", "one ~"),
        ("y ~ x ~ w", "one ~"),
        ("y ~ x +", "its end"),
        ("y ~ (1 | g", "')'"),
        ("y ~ 1 | g", "parentheses"),
        ("y ~ x * (1 | g)", "as a term"),
        ("y ~ 2 * x", r"inside I"),
        ("y ~ x + x^2", "For a power, write I"),
        ("y ~ (1 | log(g))", "not a group term"),
        ("y ~ (0 | g)", "not a group term"),
        ("y ~ (1 | g) + (x | g)", "twice"),
        ("y | trunc(x) ~ 1", "se"),
        ("y ~ se(x)", "before the ~"),
        ("y ~ y", "also a predictor"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "levels deep"),
        ("y ~ " + "x + " * 5000 + "x", "longer than"),
        ("y ~ " + " * ".join(f"x{i}" for i in range(40)), "1,000 terms"),
    ],
)
def test_bad_formulas_are_refused(formula, cause):
    with pytest.raises(pp.InputError, match=cause.replace(")", r"\)")):
        pp.fit(formula, DATA)


@pytest.mark.parametrize(
    ("formula", "family", "words"),
    [
        ("y ~ I(x > 2):w", None, r"write w \+ I\(x > 2\):w.*as.numeric\(x > 2\)"),
        ("y ~ 0 + I(a == 'u')", None, "another where it does not"),
        ("y ~ (0 + I(x > 2) | g)", None, "another where it does not"),
        ("y ~ s(x, bs = 'tp')", None, "always a cubic regression spline"),
        ("k | rate(x) ~ 1", "negative-binomial", r"Write exposure\(\)"),
    ],
)
def test_what_means_something_else_in_r_is_refused(formula, family, words):
    with pytest.raises(pp.InputError, match=words):
        pp.fit(formula, DATA, family=family)


def test_a_comparison_beside_its_margin_is_one_column_as_in_r():
    assert names("y ~ w + I(x > 2):w") == ["Intercept", "w", "w:I(x > 2)"]
    assert names("y ~ as.numeric(x > 2):w") == ["Intercept", "I(x > 2):w"]


def test_a_polynomial_keeps_its_digits_beside_one_far_value():
    x = np.append(np.linspace(0, 1, 39), 300)
    columns = reduce(make_request("y ~ 0 + poly(x, 5)"), {"x": x, "y": np.sin(x)}).linear.x
    with mpmath.workdps(60):
        powers = mpmath.matrix([[mpmath.mpf(value) ** k for k in range(6)] for value in x])
        expected = np.array(mpmath.qr(powers, mode="skinny")[0].tolist(), float).T[1:]
    np.testing.assert_allclose(np.abs(columns), np.abs(expected), atol=1e-3)


def test_no_factor_is_lost_beside_a_removed_intercept():
    data = {"y": [1.0, 2, 4, 3, 7, 5], "a": [0, 0, 1, 1, 2, 2], "b": [0, 1, 2, 0, 1, 2]}
    assert set(pp.fit("y ~ (1 | a + b - 1)", data).groups()["factor"]) == {"a", "b"}
