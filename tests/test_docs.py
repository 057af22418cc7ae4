"""Runs the code in the README, the docs and the examples.

A `text` block straight after a block of code is its output, in which a line of "..." skips lines.
"""

import inspect
import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
from helpers import EXAMPLES, ROOT

import partialpool as pp
from partialpool.cli.main import app, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page(page, scratch, capsys):
    names = {}
    for language, code, shown in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("partialpool "):
                main(shlex.split(line, comments=True)[1:])
        printed = capsys.readouterr().out
        for part in re.split(r"^ *\.\.\.\n", shown, flags=re.M):
            assert part in printed


def figures(pattern, printed):
    return np.array(re.findall(pattern, printed), float)


def lives_are_covered(printed):
    lower, upper, truth = figures(r"\((\d+) to (\d+)\); truly (\d+)", printed).T
    return len(truth) >= 8 and ((lower <= truth) & (truth <= upper)).mean() >= 0.75


def only_full_bayes_covers(printed):
    empirical, full = figures(r"short +\w+ Bayes +\S+ +\S+ +(\S+)", printed)
    return empirical < 0.85 and abs(full - 0.9) < 0.025


def partial_pooling_is_best(printed):
    none, complete, partial = figures(r"RMSE (\S+)", printed)
    return partial < min(none, complete)


# What each script is there to show. The figures of James-Stein and of the rats are the published ones.
LESSONS = {
    "battery_life.py": lives_are_covered,
    "coverage_study.py": only_full_bayes_covers,
    "funnel.py": re.compile("The centered form is wrong").search,
    "james_stein.py": re.compile(r"keeps 0\.212 .* 3\.5 times less").search,
    "prior_sensitivity.py": re.compile("The results hang on the prior").search,
    "rat_tumours.py": re.compile(r"\n +71 +1 +0\.21\d ").search,
    "three_poolings.py": partial_pooling_is_best,
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_example(script, scratch, capsys):
    runpy.run_path(f"examples/{script.name}", run_name="__main__")
    assert LESSONS[script.name](capsys.readouterr().out)


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_has_every_signature_and_option():
    page = (ROOT / "docs/reference.md").read_text()
    public = {f"pp.{name}": getattr(pp, name) for name in pp.__all__ if name[0].islower()}
    public |= {
        f"fit.{name}": member for name, member in inspect.getmembers(pp.Fit) if name[0] != "_"
    }
    for name, member in public.items():
        shown = ""
        if inspect.isfunction(member):
            parameters = inspect.signature(member).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            shown = str(inspect.Signature(bare)).replace("'", '"')
        assert f"`{name}{shown}`" in page
    for command in (name for name in app if not name.startswith("-")):
        (row,) = (line for line in page.splitlines() if f"`partialpool {command} " in line)
        for p in inspect.signature(app[command].default_command).parameters.values():
            if p.kind == p.KEYWORD_ONLY and p.name not in ("model", "output", "along", "over"):
                assert f"--{p.name.replace('_', '-')}" in row
