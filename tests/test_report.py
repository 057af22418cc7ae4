"""The report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, example
from matplotlib.text import Text
from pypdf import PdfReader

import partialpool as pp
from partialpool.cli.main import main
from partialpool.present import report, story

pytestmark = pytest.mark.desktop
HOSTILE = "</td><script>window.ran=1</script><img src=x onerror='window.ran=1'>"
FORMULA = "y | se(s) ~ (1 | g)"
DATA = {"y": [9, -20, 100, 3, -4], "s": [1] * 5, "g": ["a2", "a10", HOSTILE, "서울", "b"]}

# Appended to a copy of the page: uses it as a reader would, and leaves what it saw as the title.
READER = """<script>addEventListener("load", () => {
  const column = (i) => [...document.querySelectorAll(".sortable tbody tr")]
    .filter((row) => row.offsetHeight).map((row) => row.cells[i].textContent);
  const click = (name) => [...document.querySelectorAll("th button")].find((b) => b.textContent == name).click();
  const seen = { headings: [...document.querySelectorAll("h2")].map((h) => h.textContent) };
  click("mean"); seen.up = column(0);
  click("mean"); seen.down = column(0);
  const search = document.getElementById("search");
  search.value = "A1"; search.dispatchEvent(new Event("input")); seen.found = column(0);
  seen.said = document.getElementById("count").textContent;
  search.value = ""; dispatchEvent(new Event("pageshow")); seen.back = column(0).length;
  const box = document.querySelector("#groups .scroll");
  box.style.maxHeight = "40px"; box.scrollTop = 30; click("lower"); seen.scrolled = box.scrollTop;
  seen.images = [...document.images].map((image) => image.naturalWidth);
  seen.fetched = performance.getEntriesByType("resource").length;
  seen.ran = !!window.ran;
  document.body.style.width = "320px";
  seen.overflow = document.body.scrollWidth - document.body.clientWidth;
  document.title = JSON.stringify(seen);
})</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    pp.fit(FORMULA, DATA).report(path)
    return path


def browse(path, *options):
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    profile = f"--user-data-dir={path.parent / 'profile'}"
    command = [browser, *flags.split(), profile, *options, path.as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


def section(path, name):
    inside = re.search(f'<section id="{name}">(.*?)</section>', path.read_text("utf-8"), re.S)[1]
    return html.unescape(re.sub("<[^>]*>", "", inside))


def test_a_reader_can_sort_and_search_it_offline(page, tmp_path):
    copy = tmp_path / "copy.html"
    copy.write_text(page.read_text("utf-8") + READER, "utf-8")
    title = re.search("<title>(.*?)</title>", browse(copy, "--dump-dom"))[1]
    seen = json.loads(html.unescape(title))
    assert seen["headings"] == [
        *("Finding", "Notes", "Pictures", "Groups", "The model", "Checks", "Prior sensitivity"),
        *("Numerical accuracy", "To reproduce"),
    ]
    assert seen["up"] == seen["down"][::-1] == ["a10", "b", "서울", "a2", HOSTILE]
    assert seen["found"] == ["a10"]
    assert "1 of 5 rows" in seen["said"]
    assert (seen["back"], seen["scrolled"]) == (5, 0)
    assert len(seen["images"]) == 5
    assert min(seen["images"]) > 500
    assert (seen["fetched"], seen["ran"], seen["overflow"]) == (0, False, 0)


# Searches in a frame, leaves for another page, goes back, and then says what it finds.
RETURNING = """<title></title><iframe src="report.html"></iframe><script>
const frame = document.querySelector("iframe"), steps = [
  (page) => { page.getElementById("search").focus(); page.execCommand("insertText", false, "a1"); note(page);
    page.location = "away.html"; },
  () => history.back(),
  (page) => { note(page); document.title = JSON.stringify(seen); },
], seen = [];
const note = (page) => seen.push([page.getElementById("search").value,
  [...page.querySelectorAll(".sortable tbody tr")].filter((row) => row.offsetHeight).length]);
frame.onload = () => setTimeout(() => steps.shift()(frame.contentDocument), 200);
</script>"""


def test_after_back_the_search_box_and_the_rows_agree(page, tmp_path):
    shutil.copy(page, tmp_path / "report.html")
    (tmp_path / "away.html").write_text("<p>Another page")
    (host := tmp_path / "host.html").write_text(RETURNING)
    flags = "--dump-dom", "--virtual-time-budget=5000", "--allow-file-access-from-files"
    before, after = json.loads(
        html.unescape(re.search("<title>(.*?)</title>", browse(host, *flags))[1])
    )
    assert before == ["a1", 1]
    assert after in (["", 5], before)


def test_it_prints_on_a_few_pages(page, tmp_path):
    copy = shutil.copy(page, tmp_path / "copy.html")
    browse(copy, f"--print-to-pdf={tmp_path / 'out.pdf'}")
    assert 2 <= len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "out.pdf").read_bytes())) <= 5


def test_the_finding_names_the_extremes(page):
    finding = section(page, "finding")
    assert f"The highest is that of '{HOSTILE}' (a chance of over 99%), at 99.9" in finding
    assert "The lowest is that of 'a10'" in finding


def test_the_call_reproduces_the_fit_and_hides_the_folder(tmp_path, monkeypatch):
    formula, path = "effect | se(se) ~ (1 | school)", tmp_path / "out.html"
    options = ["--prior", "sd=half_normal(4.123456789)", "--prior", "Intercept=3", "--seed", "5"]
    main(["fit", str(EXAMPLES / "eight_schools.csv"), formula, *options, "--report", str(path)])
    assert str(EXAMPLES) not in path.read_text("utf-8")
    monkeypatch.chdir(EXAMPLES)
    exec(re.search(r"import .*\n\)", section(path, "call"), re.S)[0], names := {})
    priors = {"sd": "half_normal(4.123456789)", "Intercept": 3}
    expected = pp.fit(formula, example("eight_schools"), priors=priors, seed=5)
    assert names["fit"].draws(5, seed=0).equals(expected.draws(5, seed=0))


def test_a_failed_check_is_among_the_notes_of_a_plug_in_fit(tmp_path):
    data = {"y": [0.1, 0.2, 0, 0.15, -0.1, 0.05, 0.1, 3], "s": [0.1] * 8, "g": list("abcdefgh")}
    pp.fit(FORMULA, data, method="reml").report(tmp_path / "out.html")
    assert "'h'" in section(tmp_path / "out.html", "notes")


def test_it_stays_small_for_many_groups(tmp_path):
    rng = np.random.default_rng(0)
    data = pl.DataFrame({"y": rng.normal(0, 2, 50_000), "s": 1, "g": range(50_000)})
    pp.fit(FORMULA, data).report(path := tmp_path / "out.html")
    assert path.stat().st_size < 5e6
    assert "10,000 of 50,000" in section(path, "groups")
    assert f"<td>{data['y'].arg_max()}</td>" in path.read_text("utf-8")


def test_a_model_without_groups_has_one(tmp_path):
    data = example("twelve_cells")
    pp.fit("capacity ~ cycle", data).report(path := tmp_path / "out.html")
    told = re.search(
        r"cycle = (\d+), against \S+ with (\d+): lower by (\S+)", section(path, "finding")
    )
    last, first, fall = map(float, told.groups())
    slope = np.polyfit(data["cycle"], data["capacity"], 1)[0]
    assert fall / (first - last) == pytest.approx(slope, abs=0.005)


def test_it_never_replaces_the_input(tmp_path):
    pl.DataFrame(DATA).write_csv(path := tmp_path / "table.html")
    with pytest.raises(pp.InputError, match="is the input"):
        pp.fit(FORMULA, path).report(path)


def test_a_notebook_gets_escaped_html():
    fit = pp.fit(FORMULA, DATA)
    for shown in (fit._repr_html_(), fit.loo()._repr_html_()):
        assert "<script" not in shown
        assert HOSTILE in html.unescape(shown)


def test_the_count_of_groups_that_differ_ignores_the_origin(tmp_path):
    far, counts = example("twelve_cells").with_columns(pl.col("cycle") + 50_000), []
    for x in ("cycle", "center(cycle)"):
        pp.fit(f"capacity ~ {x} + (1 | cell)", far).report(path := tmp_path / "out.html")
        told = section(path, "differences")
        assert "baseline capacity" in told
        counts.append(int(re.search(r"Of the 12, (\d+) differ", told)[1]))
    assert abs(counts[0] - counts[1]) <= 1 < min(counts)


PHONE = """<iframe style="width: 360px; height: 700px" srcdoc="%s" onload="
  const page = this.contentDocument, box = page.querySelector('#groups .scroll');
  document.title = JSON.stringify({
    shown: [...page.querySelectorAll('#groups th')]
      .filter((th) => th.getBoundingClientRect().right <= box.offsetLeft + box.clientWidth).map((th) => th.textContent),
    hidden: [...page.images].filter((image) => image.getBoundingClientRect().right > 360).length,
    cut: [...page.querySelectorAll('.scroll')].filter((s) => s.scrollWidth > s.clientWidth + 1).length,
    hinted: [...page.querySelectorAll('.hint')].filter((hint) => hint.offsetHeight).length,
    dots: [...page.images].map((image) => image.clientWidth / image.naturalWidth * 150),
  })"></iframe>"""


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    path = tmp_path_factory.mktemp("cells") / "report.html"
    pp.fit("capacity ~ cycle + (cycle | cell)", example("twelve_cells")).report(path)
    return path


def test_a_phone_shows_each_interval_and_readable_labels(cells, tmp_path):
    (copy := tmp_path / "phone.html").write_text(
        PHONE % html.escape(cells.read_text("utf-8")), "utf-8"
    )
    seen = json.loads(
        html.unescape(re.search("<title>(.*?)</title>", browse(copy, "--dump-dom"))[1])
    )
    assert seen["shown"][:4] == ["group", "mean", "lower", "upper"]
    assert seen["hidden"] == 0
    assert seen["cut"] == seen["hinted"] > 0
    assert min(seen["dots"]) * 8 / 72 > 9  # pixels of an 8-point label


def test_print_repeats_the_headings_and_owns_up_to_a_search(tmp_path):
    data = {"y": np.sin(np.arange(400)), "s": [1] * 400, "g": [f"g{j}" for j in range(400)]}
    pp.fit(FORMULA, data).report(path := tmp_path / "out.html")
    typed = """<script>search.value = "g1"; search.dispatchEvent(new Event("input"))</script>"""
    path.write_text(
        path.read_text("utf-8") + typed.replace("search.", "document.getElementById('search')."),
        "utf-8",
    )
    browse(path, f"--print-to-pdf={tmp_path / 'out.pdf'}")
    pages = [page.extract_text() for page in PdfReader(tmp_path / "out.pdf").pages]
    with_rows = [text for text in pages if len(re.findall(r"^g1\d+ -?\d", text, re.M)) > 3]
    assert len(with_rows) > 1 and all("mean lower upper" in text for text in with_rows)
    assert any("111 of 400 rows" in text for text in pages)


def test_it_says_which_fades_fastest_and_how_surely(cells):
    finding, fit = (
        section(cells, "differences"),
        pp.fit("capacity ~ cycle + (cycle | cell)", example("twelve_cells")),
    )
    assert "capacity falls by 0.40" in finding and "for each unit of cycle" in finding
    chance = int(
        re.search(r"fastest fall is most likely that of 'c07' \(a chance of (\d+)%", finding)[1]
    )
    assert chance / 100 == pytest.approx(fit.rank("cycle")["p_worst"].max(), abs=0.03)
    assert "The slowest fall is not clear" in finding


def test_rare_events_show_their_data_per_100_000(tmp_path):
    rng = np.random.default_rng(0)
    people = rng.integers(2_000, 90_000, 300)
    data = {
        "g": range(300),
        "people": people,
        "deaths": rng.poisson(people * rng.gamma(10, 5e-6, 300)),
    }
    fit = pp.fit("deaths | exposure(people) ~ (1 | g)", data, family="gamma-poisson")
    fit.report(path := tmp_path / "out.html")
    assert re.search(r"is [45]\.\d+ \(.*?\) per 100,000", section(path, "finding"))
    assert (
        f'<td class="n">{data["deaths"][0]}</td><td class="n">{people[0]}</td>'
        in path.read_text("utf-8")
    )
    assert ">inf<" not in path.read_text("utf-8")
    # The model is sound, so however skewed its counts, the points stay in the band.
    for panel in fit.plot.checks().axes[1:]:
        x, y = panel.lines[0].get_data()
        assert panel.collections[0].get_paths()[0].contains_points(np.c_[x, y][1:-1]).all()


def paragraphs(fit):
    standings = story.standings(fit._result, 0.95, told=())
    return [story.of_term(fit._result, *pair, 0.95) for pair in standings.items()]


def test_a_departure_is_not_told_as_a_lift():
    fit = pp.fit(
        "orders | trials(visits) ~ arm + (0 + arm | country)", example("ab_test"), tolerance=0.2
    )
    told = " ".join(paragraphs(fit))
    assert "not its whole value" in told and "largest rise" not in told


def test_the_outcome_that_counts_is_named():
    rng = np.random.default_rng(0)
    data = {"g": np.arange(200) % 5, "cured": rng.choice(["cured", "ill"], 200)}
    fit = pp.fit("cured ~ (1 | g)", data, family="binomial")
    assert "proportion of cured = 'ill'" in paragraphs(fit)[0]


def labels_in(figure):
    """Those that are drawn, each with its box. An axis keeps labels for ticks that are out of view."""
    layout = figure.get_layout_engine()
    figure.set_layout_engine(None)  # as the report saves it
    figure.draw_without_rendering()
    figure.set_layout_engine(layout)
    unused = {
        text for panel in figure.axes if not panel.get_visible() for text in panel.findobj(Text)
    }
    for axis in (axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)):
        low, high = sorted(axis.get_view_interval())
        used = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        unused |= {tick.label1 for tick in axis.majorTicks if tick not in used}
    shown = (
        t for t in figure.findobj(Text) if t.get_visible() and t.get_text() and t not in unused
    )
    return [(text.get_text(), text.get_window_extent().padded(-0.5)) for text in shown]


def faults_in(figure):
    labels = labels_in(figure)
    frame = figure.bbox.padded(1)
    cut = [text for text, box in labels if not all(frame.contains(*c) for c in box.corners())]
    return cut + [(a, b) for (a, one), (b, other) in combinations(labels, 2) if one.overlaps(other)]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """The report of the A/B test, and the faults of each picture at each width."""
    path = tmp_path_factory.mktemp("trial") / "report.html"
    faults = []
    image = report._image

    def inspected(figure):
        faults.append((figure.get_figwidth(), faults_in(figure)))
        return image(figure)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_image", inspected)
        formula = "orders | trials(visits) ~ arm + (arm | country)"
        pp.fit(formula, example("ab_test"), tolerance=0.1).report(path)
    return path, faults


def test_no_label_is_cut_off_or_prints_over_another(trial):
    _, faults = trial
    assert [width for width, _ in faults] == [7.2, 3.6] * 6
    assert not [fault for _, found in faults for fault in found]


def test_crowded_names_and_long_numbers_make_way_on_a_phone():
    rng = np.random.default_rng(0)
    g = np.repeat([f"production line {j}" for j in range(12)], 6)
    x = np.tile(np.arange(6) * 250_000.0, 12)
    fit = pp.fit("y ~ x + (1 | g)", {"g": g, "x": x, "y": 5e5 + 1e5 * rng.normal(size=72)})
    for figure in (fit.plot.shrinkage(), fit.plot.curves(), fit.plot.hyperparameters()):
        panels = len([panel for panel in figure.axes if panel.get_visible()])
        assert not faults_in(report.for_phone(figure))
        assert len(figure.axes) == panels


def test_each_arm_keeps_its_own_counts(trial):
    path, _ = trial
    for country, _, visits, orders in example("ab_test").rows():
        row = re.search(f"<tr><td>{country}</td>.*", path.read_text("utf-8"))[0]
        assert f"<td>{orders} / {visits}</td>" in row
    finding = section(path, "finding")
    assert "log odds" not in finding
    # Germany's own counts give z = 2.2, and Norway is the only small country whose counts fell.
    clear, unclear = re.search("clearly higher in (.*) either way in (.*)", finding).groups()
    assert "'Germany'" in clear and "'Norway'" in unclear


DESKTOP = """<script>addEventListener("load", () => {
  document.body.style.fontFamily = "DejaVu Sans";
  const tables = [...document.querySelectorAll(".sortable")];
  const means = () => tables.map((t) => [...t.tBodies[0].rows].map((row) => +row.cells[1].textContent));
  const before = means();
  tables[0].tHead.rows[0].cells[1].click();
  const cut = [...document.querySelectorAll(".scroll")].map((box) => box.scrollWidth - box.clientWidth);
  document.title = JSON.stringify({ before, after: means(), cut });
})</script>"""


def test_a_desktop_shows_whole_tables_and_sorts_each_term_by_itself(trial, tmp_path):
    (copy := tmp_path / "copy.html").write_text(trial[0].read_text("utf-8") + DESKTOP, "utf-8")
    title = re.search("<title>(.*?)</title>", browse(copy, "--dump-dom", "--window-size=1280,900"))
    seen = json.loads(html.unescape(title[1]))
    assert not any(seen["cut"])
    assert seen["after"] == [sorted(seen["before"][0]), seen["before"][1]]


def test_groups_called_apart_are_marked_and_leave_out_the_average_shown(tmp_path):
    """The deaths after heart surgery in twelve hospitals, from the BUGS examples."""
    deaths = [0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24]
    operations = [47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360]
    data = {"g": list("ABCDEFGHIJKL"), "k": deaths, "n": operations}
    fit = pp.fit("k | trials(n) ~ (1 | g)", data, family="beta-binomial")
    fit.report(path := tmp_path / "out.html")
    average, named = re.search(
        r"their average, ([\d.]+): (.*?)\.", section(path, "finding")
    ).groups()
    assert float(average) == pytest.approx(fit.groups()["mean"].mean(), abs=0.0005)
    apart = fit.groups().filter(~pl.lit(float(average)).is_between("lower", "upper"))["group"]
    marked = re.findall("<tr><td>(.)</td>.*[▲▼]", path.read_text("utf-8"))
    assert "H" in marked
    assert sorted(re.findall("'(.)'", named)) == marked == apart.to_list()
    assert "alpha and beta" not in section(path, "model")  # whose rows are left out
    assert "n: the group's rows" not in section(path, "groups")
