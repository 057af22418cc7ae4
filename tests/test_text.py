"""Rows that are no data, our own files read back, and users' text on its way out."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from helpers import assert_same, noted

import partialpool as pp
from partialpool.cli.main import main

FORMULA = "y ~ (1 | g)"
CLEAN = pl.DataFrame({"g": [*"abcd"] * 5, "y": np.random.default_rng(0).normal(5, 1, 20).round(2)})


def saved(tmp_path, text, name="rows.csv"):
    (path := tmp_path / name).write_text(text, "utf-8")
    return path


def command(*arguments):
    main(list(map(str, arguments)))


@pytest.mark.parametrize("separator", ",;\t")
def test_a_bare_na_is_missing_only_where_text_is_quoted(separator, tmp_path):
    data = pl.concat(
        [CLEAN, pl.DataFrame({"g": ["NA", "NA", "x,NA,y", None], "y": [1.0, 2, 3, 4]})]
    )
    quoted = data.write_csv(separator=separator, quote_style="non_numeric", null_value="NA")
    with pytest.warns(pp.DataWarning) as warned:
        groups = pp.fit(FORMULA, saved(tmp_path, quoted)).groups()
    assert dict(groups.select("group", "n").rows()) == dict.fromkeys("abcd", 5) | {
        "NA": 2,
        "x,NA,y": 1,
    }
    assert "Left out 1 row" in str(warned[0].message)
    with pytest.warns(pp.DataWarning, match="'NA' was taken as a label"):
        bare = pp.fit(
            FORMULA, saved(tmp_path, data.write_csv(separator=separator, null_value="NA"))
        )
    assert bare.groups().filter(group="NA")["n"].item() == 3


@pytest.mark.parametrize(
    "rows",
    [
        "Mean,5.1\nSD,1.0\nMin,3\nMax,7\nCount,20\n",
        "\nMin,3\nMax,7\n",
        "Pooled,5.1\n",
        "Pooled estimate (random),5.1\n",
        "RE Model,5.1\n",
        "#d,5.5\n",
        "# 4,5.5\n",
        "Total (95% CI),3.3\n",
    ],
)
def test_rows_that_may_be_no_data_are_refused_with_their_line(rows, tmp_path):
    with pytest.raises(pp.InputError, match=r"Line 2[23] of"):
        pp.fit(FORMULA, saved(tmp_path, CLEAN.write_csv() + rows))


@pytest.mark.parametrize("labels", [["SD", "ND", "WY"], ["Ann", "Max", "Zoe"], ["#1", "#2", "#3"]])
def test_groups_with_such_names_stay(labels, tmp_path):
    text = "g,y\n" + "".join(
        f"{label},{y}\n" for label, y in zip(labels, [4.1, 5.3, 7.7], strict=True)
    )
    assert len(pp.fit("y | se(1) ~ (1 | g)", saved(tmp_path, text)).groups()) == 3


def test_comments_are_skipped(tmp_path):
    lines = CLEAN.write_csv().splitlines()
    lines[5:5] = ["# recalibrated,7", '## the 5" probe, as before, is out', "#note"]
    fit = pp.fit(FORMULA, saved(tmp_path, "\n".join(lines)))
    assert fit.groups().equals(pp.fit(FORMULA, CLEAN).groups())


@pytest.mark.parametrize(
    "layout", ["{g}\t{y}\t{note}", "{note}\t{g}\t{y}", "{g}\t{note}\t{note}\t{y}"]
)
def test_ditto_marks_never_swallow_cells_or_rows(layout, tmp_path):
    notes = ["ok", '"', '"', ""] * 5
    rows = [
        layout.format(g=g, y=y, note=note) for (g, y), note in zip(CLEAN.rows(), notes, strict=True)
    ]
    with pytest.raises(pp.InputError, match=r"line 3 of.*ditto"):
        pp.fit(
            FORMULA, saved(tmp_path, "\n".join([layout.format(g="g", y="y", note="note"), *rows]))
        )


def test_a_ditto_mark_is_no_label():
    with pytest.raises(pp.InputError, match="ditto"):
        pp.fit(FORMULA, CLEAN.with_columns(pl.col("g").replace("b", '"')))


def test_a_merged_measurement_is_refused(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "rows.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([CLEAN.columns, *CLEAN.rows()]):
            sheet.write_row(number, 0, row)
        sheet.merge_range(4, 1, 6, 1, 5.5, book.add_format())
    with pytest.raises(pp.InputError, match=r"line 5 .*'y' is merged"):
        pp.fit(FORMULA, path)


@pytest.mark.parametrize(
    "form", ["%Y%m%dT%H%M%S", "%Y%m%dT%H%M", "%Y%m%d_%H%M%S", "%Y%m%dT%H%M%S%.3fZ"]
)
def test_compact_timestamps_are_times(form, tmp_path):
    minutes = 977 * pl.int_range(20)
    data = CLEAN.with_columns(t=pl.datetime(2024, 1, 20, 8) + pl.duration(minutes=minutes))
    path = saved(tmp_path, data.with_columns(pl.col("t").dt.to_string(form)).write_csv())
    found, expected = (pp.fit("y ~ t + (1 | g)", rows).population() for rows in (path, data))
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "parquet", "json"])
@pytest.mark.filterwarnings("ignore::partialpool.DataWarning")
def test_what_we_write_is_read_back_unchanged(ending, tmp_path):
    labels = ["-20C", "+25C", "=1+1", "'=1", "''@a", "'plain", "#7", "NA", 'a "b", c', "01", "-5"]
    design = pl.DataFrame({"-g": labels * 3}, {"-g": pl.Categorical})
    design.write_parquet(plan := tmp_path / "plan.parquet")
    truth = [f"--truth={pair}" for pair in ("Intercept=0", "sd=1", "sigma=1")]
    command("simulate", plan, "y ~ (1 | `-g`)", *truth, "--out", out := tmp_path / f"out.{ending}")
    assert sorted(pp.fit("y ~ (1 | `-g`)", out).groups()["group"]) == sorted(labels)
    if ending == "csv":
        written = pl.read_csv(out, infer_schema=False).to_series()
        assert (
            written.name == "'-g" and written.str.contains("^[-+=@]").sum() == 3
        )  # -5 is a number


def test_a_files_decimal_commas_become_points_beside_our_numbers(tmp_path, capsys):
    lines = [f"{i},1;{i},25;{9 + i};{20 - i};100;90" for i in range(6)]
    trials = saved(tmp_path, "\n".join(["study;dose;ai;ci;n1i;n2i", *lines]))
    command("effect-sizes", trials, "OR", "--format", "csv")
    assert pl.read_csv(io.StringIO(capsys.readouterr().out))["dose"].to_list() == [
        i + 0.25 for i in range(6)
    ]
    command("predict", trials, "ai | se(1) ~ dose + (1 | study)", trials, "--format", "json")
    row = json.loads(capsys.readouterr().out)["table"][1]
    assert (row["study"], row["dose"]) == ("1,1", 1.25)


def test_no_escape_code_reaches_the_terminal(tmp_path, capsys):
    name = "g\x1b[31m"
    path = saved(
        tmp_path, CLEAN.rename({"g": name}).with_columns(**{"\x1b]0;x\x07": 1}).write_csv()
    )
    command("predict", path, f"y ~ (1 | `{name}`)", path)
    command("average", path, f"y ~ (1 | `{name}`)", "--by", name)
    command("fit", path, f"y ~ (1 | `{name}`)")
    with pytest.raises(SystemExit):
        command("effect", path, f"y ~ (1 | `{name}`)", name)
    assert "\x1b" not in "".join(capsys.readouterr())


def ratings():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    return x, 1 + np.digitize(x + rng.logistic(size=200), [-2, -0.7, 0.7, 2])


def test_an_unordered_category_gives_a_rating_no_order():
    x, stars = ratings()
    backwards = pd.DataFrame({"x": x, "y": pd.Categorical(stars, [5, 4, 3, 2, 1])})
    found, expected = (
        pp.fit("y ~ x", rows, family="ordinal") for rows in (backwards, {"x": x, "y": stars})
    )
    assert found.population()["median"].to_list() == pytest.approx(
        expected.population()["median"].to_list()
    )
    with pytest.raises(pp.InputError, match="order is not known"):
        pp.fit(
            "y ~ x",
            backwards.assign(y=backwards.y.cat.rename_categories([*"edcba"])),
            family="ordinal",
        )


@pytest.mark.parametrize("code", [9, 99, -9, 888])
def test_a_code_for_no_answer_is_missing_unless_it_is_listed(code):
    x, stars = ratings()
    data = pl.DataFrame({"x": x, "y": np.where(np.arange(200) % 20, stars, code)})
    with pytest.warns(pp.DataWarning):
        fit = pp.fit("y ~ x", data, family="ordinal")
    assert noted(fit, f"'{code}'", "missing answer")
    assert_same(
        fit.average(), pp.fit("y ~ x", data.filter(pl.col("y") != code), family="ordinal").average()
    )
    levels = ", ".join(map(str, sorted({*stars.tolist(), code})))
    assert "200 rows" in pp.fit(f"ordered(y, levels = c({levels})) ~ x", data).summary(notes=False)


def test_the_top_of_a_long_scale_is_no_code(recwarn):
    pp.fit("y ~ 1", {"y": [1, 2, 3, 4, 5, 6, 7, 9] * 5}, family="ordinal")
    pp.fit("y ~ 1", {"y": [-2, -1, 0, 1, 2] * 5}, family="ordinal")
    assert not recwarn
