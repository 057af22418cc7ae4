import io
import json
import subprocess
import sys

import polars as pl
import pytest
from helpers import EXAMPLES, assert_same, example

import partialpool as pp
from partialpool.cli.main import main

SCHOOLS = [str(EXAMPLES / "eight_schools.csv"), "effect | se(se) ~ (1 | school)"]


def run(capsys, *arguments):
    try:
        main([str(argument) for argument in arguments])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_the_summary_states_the_model(capsys):
    status, out, err = run(capsys, "fit", *SCHOOLS, "--prior", "sd=half_cauchy(5)", "--level", 0.9)
    assert (status, err) == (0, "")
    for words in ("1. Observations", "exchangeable", "half_cauchy(5)", "90% interval", "Accuracy"):
        assert words in out


def test_csv_is_the_group_table_and_notes_go_to_stderr(capsys):
    _, out, err = run(capsys, "fit", *SCHOOLS, "--format", "csv", "--method", "reml")
    expected = pp.fit(SCHOOLS[1], SCHOOLS[0], method="reml").groups()
    assert pl.read_csv(io.StringIO(out)).equals(expected)
    assert "too narrow" in err


def test_json_is_valid_with_infinite_moments(capsys):
    rats = [EXAMPLES / "rat_tumours.csv", "tumours | trials(rats) ~ (1 | experiment)"]
    _, out, _ = run(capsys, "fit", *rats, "--family", "beta-binomial", "--format", "json")
    document = json.loads(out, parse_constant=pytest.fail)
    assert list(document) == ["population", "groups", "accuracy", "notes"]
    assert document["population"][2]["mean"] == "inf"
    assert len(document["groups"]) == 71


@pytest.mark.parametrize(("name", "read"), [("o.csv", pl.read_csv), ("o.parquet", pl.read_parquet)])
def test_parquet_in_and_a_file_out(capsys, tmp_path, name, read):
    example("eight_schools").write_parquet(tmp_path / "in.parquet")
    run(capsys, "fit", tmp_path / "in.parquet", SCHOOLS[1], "--out", tmp_path / name)
    assert_same(read(tmp_path / name), pp.fit(SCHOOLS[1], SCHOOLS[0]).groups(), 1e-9)


def test_the_input_is_never_replaced(capsys, tmp_path):
    path, link = tmp_path / "in.csv", tmp_path / "link.csv"
    example("eight_schools").write_csv(path)
    link.symlink_to(path)
    status, _, err = run(capsys, "fit", path, SCHOOLS[1], "--out", link)
    assert status == 2
    assert "is the input" in err
    assert pl.read_csv(path).equals(example("eight_schools"))


def test_labels_stay_text(capsys, tmp_path):
    labels = ["=1+1", "[bold]", "\x1b[31mred", "-2", "@x"]
    pl.DataFrame({"g": labels, "y": range(5), "se": 1}).write_parquet(tmp_path / "in.parquet")
    arguments = ["fit", tmp_path / "in.parquet", "y | se(se) ~ (1 | g)"]
    _, out, _ = run(capsys, *arguments, "--out", tmp_path / "out.csv")
    assert "[bold]" in out
    assert "\x1b" not in out
    written = set(pl.read_csv(tmp_path / "out.csv")["group"])
    assert written == {"'=1+1", "[bold]", "\x1b[31mred", "-2", "'@x"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([SCHOOLS[0], "efect ~ (1 | school)"], "Did you mean 'effect'"),
        ([*SCHOOLS, "--prior", "flat"], "NAME=PRIOR"),
        ([*SCHOOLS, "--level", "95"], "between 0 and 1"),
        ([*SCHOOLS, "--format", "xml"], "xml"),
        ([*SCHOOLS, "--out", "groups.doc"], ".csv"),
        ([SCHOOLS[0]], "FORMULA"),
    ],
)
def test_bad_input_exits_with_2(capsys, arguments, cause):
    status, out, err = run(capsys, "fit", *arguments)
    assert (status, out) == (2, "")
    assert cause in err


def test_version_and_help(capsys):
    assert run(capsys, "--version")[1].strip() == pp.__version__
    assert "partialpool fit cells.csv" in run(capsys, "fit", "--help")[1]


def test_a_small_fit_loads_nothing_heavy():
    script = (
        f"import sys, partialpool; str(partialpool.fit({SCHOOLS[1]!r}, {SCHOOLS[0]!r}));"
        "print({'numba', 'scipy.stats', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_lives_from_the_command(capsys):
    cells = [EXAMPLES / "twelve_cells.csv", "capacity ~ cycle + (cycle | cell)"]
    status, out, err = run(capsys, "life", *cells, "cycle", 0.5, "--relative", "--format", "csv")
    with pytest.warns(pp.ExtrapolationWarning):
        assert pl.read_csv(io.StringIO(out)).equals(
            pp.fit(*cells[::-1]).life("cycle", 0.5, relative=True)
        )
    assert status == 0 and "beyond anything" in err
