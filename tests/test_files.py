"""Files as people save them give the clean file's numbers, or a message that names the cause."""

import datetime
import gzip
import io
import subprocess
import sys
import warnings
import zipfile
from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from helpers import assert_same
from python_calamine import CalamineWorkbook

import partialpool as pp
from partialpool.cli.main import main
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.request import make_request

FORMULA, KNOWN = "load ~ hours + (1 | cell)", {"sd": 300, "sigma": 50}
rng = np.random.default_rng(0)
ROWS = [
    (label, float(hours), round(float(rng.normal(level - hours, 50)), 2))
    for label, level in [("01", 1200), ("Zelle 2", 900), ("c3", 40)]
    for hours in (0.5, 20, 100.25)
]
HEADER = ("cell", "hours", "load")
CLEAN = pl.DataFrame(ROWS, schema=HEADER, orient="row")


def fitted(data, formula=FORMULA, **options):
    return pp.fit(formula, data, priors=KNOWN, **options).groups()


def lines(separator=",", number=str, header=HEADER, rows=ROWS):
    cells = [header, *((label, *map(number, numbers)) for label, *numbers in rows)]
    return "".join(separator.join(row) + "\n" for row in cells)


def saved(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def workbook(**sheets):
    with xlsxwriter.Workbook(stream := io.BytesIO()) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for r, row in enumerate(rows):
                sheet.write_row(r, 1, row)
    return stream.getvalue()


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "semicolons and decimal commas": lines(";", lambda n: str(n).replace(".", ",")),
    "quoted decimal commas": lines(",", lambda n: '"' + str(n).replace(".", ",") + '"'),
    "dots between thousands": lines(";", german),
    "commas between thousands": lines(",", lambda n: f'"{n:,.2f}"'),
    "a true minus": lines().replace("-", "\N{MINUS SIGN}"),
    "tabs": lines("\t"),
    "byte-order mark": lines().encode("utf-8-sig"),
    "UTF-16": lines("\t").encode("utf-16"),
    "Windows line ends": lines().replace("\n", "\r\n"),
    "old Mac line ends": lines().replace("\n", "\r"),
    "a title": 'Load by cell, in "hours\nrun 7;2024\n\n' + lines(),
    "blank rows": lines().replace("\n", "\n\n,,\n"),
    "a footnote": lines() + "\nSource: the lab\n",
    "spaces": lines(" , "),
    "trailing separators": lines().replace("\n", ",,\n"),
    "capitals": lines(header=("CELL", " Hours", "Load ")),
    "a repeated header": lines(rows=ROWS[:4]) + lines(rows=ROWS[4:]),
    "gzip": gzip.compress(lines().encode()),
    "JSON Lines": CLEAN.write_ndjson(),
    "JSON": CLEAN.write_json(),
    "Excel": workbook(notes=[["read me"]], data=[["A title"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms(form, tmp_path):
    assert fitted(saved(tmp_path, FORMS[form])).equals(fitted(CLEAN))


@contextmanager
def as_if_large(block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("partialpool.data.read.text.BLOCK", block)
        patch.setattr("partialpool.data.read.grid.IN_MEMORY_BYTES", 0)
        yield


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_when_streamed(form, tmp_path):
    with as_if_large(20):
        assert_same(fitted(saved(tmp_path, FORMS[form])), fitted(CLEAN), 1e-6)


HARMLESS = [  # to a line of cell, hours, load and a remark
    lambda line: line + '5" pipe',
    lambda line: line + '"two\nlines, and ""more"""',
    lambda line: line + "25°C",
    lambda line: line + ",,",
    lambda line: line.removesuffix(","),
    lambda line: line + "\n",
    lambda line: line + "\n,,,",
    lambda line: line + "\ncell,hours,load,remark",
    lambda line: '"' + line.replace(",", '", "', 2).removesuffix(",") + '"',
    lambda line: " " + line.replace(",", " , "),
]
HARMFUL = [
    lambda line: line + "a,b",
    lambda line: line + '"open',
    lambda line: line.replace(".", "..", 1),
    lambda line: line + "\nc9,1,",
    lambda line: line + "\nlone",
]


@pytest.mark.parametrize("seed", range(40))
def test_size_changes_no_result_and_no_message(seed, tmp_path):
    rng = np.random.default_rng(seed)
    body = [line + "," for line in lines().splitlines()[1:]]
    for row in rng.choice(len(body), 5, replace=False):
        body[row] = rng.choice(HARMLESS + HARMFUL * (seed % 2))(body[row])
    text = "\n".join(["A title", "cell,hours,load,remark", *body, *["", "A footnote"][: seed % 3]])
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    path = saved(tmp_path, text.encode(rng.choice(["utf-8", "utf-16", "cp1252"])))

    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                table = fitted(path).select("group", "n", pl.col("mean").round(5))
            except pp.InputError as error:
                return str(error)
        return table.rows(), [str(warning.message) for warning in caught]

    small = outcome()
    with as_if_large(int(rng.integers(1, 60))):
        assert outcome() == small
    if seed % 2 == 0:
        assert small == (fitted(CLEAN).select("group", "n", pl.col("mean").round(5)).rows(), [])


def test_a_message_counts_the_lines_inside_a_cell(tmp_path):
    text = 'cell,hours,load,remark\na,1,2,"x\ny"\n\na,2,oops,\n'
    with pytest.raises(pp.InputError, match=r"row 2 \(line 5 "):
        fitted(saved(tmp_path, text))


def totalled(label, grand=False):
    rows = []
    for start in range(0, 9, 3):
        own = ROWS[start : start + 3]
        rows += own + [(label.format(own[0][0]), 0, round(sum(r[2] for r in own), 2))] * (not grand)
    return lines(rows=rows + [(label, 0, round(sum(r[2] for r in ROWS), 2))] * grand)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("text", "line"),
    [(totalled("{} Ergebnis"), 5), (totalled("소계"), 5), (totalled("Razem", grand=True), 11)],
)
def test_totals_are_found_by_their_sums(text, line, large, tmp_path):
    with (
        as_if_large(30) if large else nullcontext(),
        pytest.raises(pp.InputError, match=f"Line {line} .*totals"),
    ):
        fitted(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("a,4,51 b,,47 c,9,63 d,7,80 Total,26,241", 6),
        ("a,14,251 b,6,147 Zusammen,36,541 c,9,63 d,7,80", 4),
        ("N,27,461 a,14,251 b,13,210 S,16,143 c,9,63 d,7,80", 2),
        ("a,4,50 b,6,50 c,10,100 d,7,80", None),
        ("a,8,100 b,12,100 c,10,100 Control,30,300", None),
    ],
)
def test_totals_anywhere_but_not_in_a_round_design(rows, line, tmp_path):
    path = saved(tmp_path, "g,k,n\n" + rows.replace(" ", "\n"))
    with pytest.raises(pp.InputError, match=f"Line {line} .*totals") if line else nullcontext():
        assert reduce(make_request("k | trials(n) ~ (1 | g)"), path).rows == 4


def test_a_group_may_be_called_total(tmp_path):
    assert "Total" in fitted(saved(tmp_path, lines().replace("c3", "Total")))["group"]
    firms = "firm,k,n\nBP,2,50\nEni,3,40\nShell,5,70\nTotal,10,60\n"
    assert (
        len(
            pp.fit(
                "k | trials(n) ~ (1 | firm)", saved(tmp_path, firms), family="beta-binomial"
            ).groups()
        )
        == 4
    )


def test_small_counts_are_seldom_taken_for_totals(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(100):
        k = rng.poisson(rng.choice([0.5, 3, 20]), rng.integers(4, 12))
        text = "g,k\n" + "".join(f"g{j},{count}\n" for j, count in enumerate(k))
        assert reduce(
            make_request("k ~ (1 | g)", family="poisson"), saved(tmp_path, text)
        ).rows == len(k)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ('g,k\na,"6,718"\nb,776\n', [6718, 776]),
        ("g;k\na;6.718\nb;776\n", [6718, 776]),
        ("g;k\na;3.000\nb;776\n", [3000, 776]),
        ("g,k\na,3.000\nb,12.000\n", [3, 12]),
        ('g,k\na,"12,34,567"\nb,5\n', [1234567, 5]),
    ],
)
def test_marks_in_counts(text, counts, tmp_path):
    assert (
        reduce(make_request("k ~ (1 | g)", family="poisson"), saved(tmp_path, text)).y.tolist()
        == counts
    )


def test_a_stated_encoding(tmp_path):
    path = saved(tmp_path, lines().replace("c3", "Łódź").encode("cp1250"))
    fit = pp.fit(FORMULA, path, priors=KNOWN, encoding="cp1250")
    assert "Łódź" in fit.groups()["group"]
    assert "read as cp1250" in str(fit)
    assert not fit.predict(path)["new_group"].any()
    for encoding, cause in ("utf-8", "encoding="), ("klingon", "No encoding"):
        with pytest.raises(pp.InputError, match=cause):
            fitted(path, encoding=encoding)


def test_a_folder_of_parquet_files(tmp_path):
    for label, part in zip(
        ["01", "1", "2"], CLEAN.partition_by("cell", include_key=False), strict=True
    ):
        for folder in f"cell={label}", f"_temporary/cell={label}", f"cell={label}/.draft":
            (tmp_path / folder).mkdir(parents=True)
            part.write_parquet(tmp_path / folder / "0.parquet")
    assert fitted(tmp_path).select("group", "n").rows() == [("01", 3), ("1", 3), ("2", 3)]
    (tmp_path / "_delta_log").mkdir()
    for path in tmp_path, tmp_path / "*" / "*.parquet":
        with pytest.raises(pp.InputError, match="Delta"):
            fitted(path)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ("Zelle", "Größe", "Müller")),
        ("cp1252", ("cell", "load", "25°C")),
        ("cp949", ("셀", "용량", "가나다")),
        ("cp949", ("공장", "용량", "서울 부산 대구 똠방")),
    ],
)
def test_legacy_encodings(encoding, names, tmp_path):
    cell, load, label = names
    text = lines(header=(cell, "hours", load)).replace("c3", label)
    table = fitted(saved(tmp_path, text.encode(encoding)), f"{load} ~ hours + (1 | {cell})")
    assert label in table["group"]
    assert_same(table.sort("mean"), fitted(CLEAN).sort("mean"), 1e-9)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('cell,hours,load\na,1,"1,234"\na,2,987\nb,1,55\n', "'1,234' in row 1 .line 2.*ambiguous"),
        ('cell,hours,load\na,"1,000",1\na,"2,000",9\nb,"3,000",5\n', "'1,000'.*ambiguous"),
        ("cell;hours;load\na;1,5;1.234\na;2;9\n", "'1.234'.*ambiguous"),
        ("cell;hours;load\na;250;1\na;1.000;9\n", "'1.000'.*ambiguous"),
        ("cell;hours;load\na;1,5;1.25\na;2;9\n", "decimal mark"),
        ("cell,hours,load\na,1,1,234\n", "Line 2 .*more cells"),
        ("cell,hours,load\na,10%,1\na,20%,2\n", "'10%'.*factor"),
        ("cell,hours,load\na,01/02/2024,1\na,03/02/2024,2\n", "order is ambiguous"),
        ("cell,hours,load\na,2024-13-45,1\na,2024-01-01,2\n", "does not exist"),
        (lines() + "Total,362.25,5000\n", "Line 11 .*totals"),
        (lines() + "Mean,40,700\n", "Line 11 .*totals"),
        (lines().replace("Zelle 2", '"Zelle 2', 1), "line 5 .*quotation"),
        (
            lines(header=("cell", "load", "load")).replace("cell,", "hours,cell,", 1),
            "could be any of",
        ),
        (lines(header=("cell", "hours", "lode")), "Did you mean 'lode'"),
        ('{"cell": 1}\n{"cell": \n', "Line 2 .*JSON"),
        (gzip.compress(lines().encode())[:-12], "Can't read"),
        (b"PK\x03\x04 broken", "workbook"),
        (b"\x89PNG\r\n\x1a\n" + bytes(200), "not a table"),
        ("", "empty"),
        ("cell,hours,load\n", "no rows"),
    ],
)
def test_ambiguous_or_broken_files(content, cause, tmp_path):
    with pytest.raises(pp.InputError, match=cause):
        fitted(saved(tmp_path, content))


def test_an_opendocument_workbook(tmp_path):
    pl.DataFrame(CLEAN).to_pandas().to_excel(tmp_path / "cells.ods", index=False)
    assert_same(fitted(tmp_path / "cells.ods"), fitted(CLEAN), 1e-6)


def test_several_sheets(tmp_path):
    path = saved(tmp_path, workbook(old=[HEADER, *ROWS[:6]], new=[HEADER, *ROWS]), "book.xlsx")
    with pytest.raises(pp.InputError, match=r"Several sheets.*'old', 'new'"):
        fitted(path)
    assert fitted(path, sheet="new").equals(fitted(CLEAN))
    assert fitted(path, sheet=2).equals(fitted(CLEAN))
    with pytest.raises(pp.InputError, match="no sheet 'neu'"):
        fitted(path, sheet="neu")


def test_a_label_merged_over_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "merged.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        for r, (label, *numbers) in enumerate(ROWS, 1):
            sheet.write_row(r, 1, numbers)
            if r % 3 == 1:
                sheet.merge_range(r, 0, r + 2, 0, label)
    assert fitted(tmp_path / "merged.xlsx").equals(fitted(CLEAN))


def test_limits(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "cell")
        sheet.write("XFD1048576", 1)
    with pytest.raises(pp.InputError, match="XFD1048576"):
        fitted(tmp_path / "far.xlsx")
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w") as archive:
        archive.writestr("part", "")
        archive.infolist()[0].file_size = 2_000_000_000
    with pytest.raises(pp.InputError, match=r"unpacks to 2\.0 GB"):
        fitted(tmp_path / "big.xlsx")
    monkeypatch.setattr("partialpool.data.read.files.MAX_UNPACKED", 1000)
    with pytest.raises(pp.InputError, match="limit"):
        fitted(saved(tmp_path, gzip.compress(bytes(2000))))
    many = {"y": np.arange(50_000), "shop": [f"s{i}" for i in range(50_000)]}
    with pytest.raises(pp.InputError, match=r"50,000 levels.*\(1 \| shop\)"):
        pp.fit("y ~ shop", many)


def test_standard_input():
    command = [sys.executable, "-m", "partialpool", "fit", "-", FORMULA, "--format", "csv"]
    priors = [f"--prior={name}={value}" for name, value in KNOWN.items()]
    out = subprocess.check_output([*command, *priors], input=FORMS["UTF-16"])
    assert_same(pl.read_csv(out), fitted(CLEAN), 1e-9)


@pytest.mark.parametrize("kind", ["polars", "zoned", "pandas", "text", "Excel", "duration"])
def test_dates_are_days_since_the_first(kind, tmp_path):
    spans = [datetime.timedelta(days) for days in CLEAN["hours"]]
    data = CLEAN.with_columns(
        hours=pl.Series([datetime.datetime(2024, 3, 1) + span for span in spans])
    )
    if kind == "Excel":
        data.write_excel(tmp_path / "dates.xlsx")
    data = {
        "polars": lambda: data,
        "zoned": lambda: data.with_columns(pl.col("hours").dt.replace_time_zone("UTC")).to_pandas(),
        "pandas": data.to_pandas,
        "text": lambda: saved(tmp_path, data.write_csv(datetime_format="%Y-%m-%d %H:%M")),
        "Excel": lambda: tmp_path / "dates.xlsx",
        "duration": lambda: CLEAN.with_columns(hours=pl.Series(spans)),
    }[kind]()
    fit = pp.fit(FORMULA, data, priors=KNOWN)
    table = fit.groups()
    assert_same(
        pl.from_pandas(table) if isinstance(table, pd.DataFrame) else table, fitted(CLEAN), 1e-6
    )
    assert (
        "hours is in days." if kind == "duration" else "hours is in days since 2024-03-01."
    ) in str(fit)
    if kind != "duration":
        later = fit.predict({"cell": ["01", "01"], "hours": ["2024-03-11", "2024-03-11T00:00:00Z"]})
        np.testing.assert_allclose(
            later["mean"], fit.predict({"cell": ["01"], "hours": [10]})["mean"][0]
        )


def test_labels_stay_text_in_a_workbook(tmp_path):
    path = saved(tmp_path, lines().replace("c3", "=1+1"))
    main(["fit", str(path), FORMULA, "--out", str(tmp_path / "out.xlsx")])
    rows = (
        CalamineWorkbook.from_path(tmp_path / "out.xlsx")
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    assert [row[1] for row in rows] == ["group", "01", "=1+1", "Zelle 2"]
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    path, out = saved(tmp_path, lines()), saved(tmp_path, "old", "out.parquet")
    monkeypatch.setattr("pathlib.Path.write_bytes", fail)
    with pytest.raises(SystemExit, match="2"):
        main(["fit", str(path), FORMULA, "--out", str(out)])
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {path, out}


def rows_of(formula, data, **options):
    found = reduce(make_request(formula, **options), data)
    return [found.y.tolist(), found.count.tolist(), np.ravel(found.censored).tolist()]


LIVES = pl.DataFrame({"t": [3.0, 5, 8, 9, 9], "failed": [True, True, True, False, None]})


@pytest.mark.parametrize("marks", ["1 - failed", 'state != "failed"'])
def test_flags_and_gaps_as_r_writes_them(marks, tmp_path):
    lives = LIVES.with_columns(state=pl.col("failed").replace_strict({True: "failed", False: "on"}))
    lives.write_csv(path := tmp_path / "lives.csv", null_value="NA")
    formula = f"t | cens({marks}) ~ 1"
    expected = rows_of("t | cens(c) ~ 1", {"t": [3, 5, 8, 9], "c": [0, 0, 0, 1]}, family="weibull")
    assert rows_of(formula, path, family="weibull") == expected


def test_labels_that_only_look_like_something_else(tmp_path):
    (path := tmp_path / "plates.csv").write_text(
        "PAR1,plate\n" + "".join(f"{i % 5},P0{i % 3}\n" for i in range(12))
    )
    names = pp.fit("PAR1 ~ plate", path).population()["parameter"]
    assert names.to_list() == ["Intercept", "plate[P01]", "plate[P02]", "sigma"]


def test_rows_to_predict_follow_the_fitted_marks(tmp_path):
    (fitted := tmp_path / "a.csv").write_text(
        "x;y\n1.000,5;2\n2.500;3\n3.000;5\n4.250;4,5\n900;1\n"
    )
    (new := tmp_path / "b.csv").write_text("x;note\n1.500;a\n2.000;b\n")
    fit = pp.fit("y ~ x", fitted)
    assert fit.predict(new).equals(fit.predict({"x": [1500, 2000]}))
    (typed := tmp_path / "c.jsonl").write_text('{"x": 1.125}\n')
    assert fit.predict(typed).equals(fit.predict({"x": [1.125]}))


def test_a_mistyped_base_of_the_response_is_refused():
    with pytest.raises(pp.InputError, match="no level 'Yes'"):
        pp.fit('relevel(y, "Yes") ~ 1', {"y": ["no", "yes", "yes"]}, family="binomial")
