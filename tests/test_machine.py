"""The machine around a fit: its limits, its disks and its processes."""

import gzip
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
from helpers import EXAMPLES, ROOT
from threadpoolctl import threadpool_info, threadpool_limits

import partialpool as pp
from partialpool.data.read import files
from partialpool.data.reduce import memory
from partialpool.numerics.work import one_blas_thread, working

FIT = "pp.fit('fade ~ (1 | cell)', pp.example('eight_cells'))"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")


def run(code, **options):
    command = [sys.executable, "-c", f"import partialpool as pp\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def test_the_examples_come_with_the_package(tmp_path):
    assert run(f"print(len({FIT}.groups()))", cwd=tmp_path).stdout == "8\n"
    with pytest.raises(pp.InputError, match="Did you mean 'eight_cells'"):
        pp.example("eight_cell")


@linux
def test_a_forked_process_fails_at_once_with_the_remedy():
    code = f"""
import multiprocessing
def go(_): {FIT}
go(0)
multiprocessing.get_context('fork').Pool(1).map_async(go, [0]).get(20)"""
    assert "get_context('spawn')" in run(code).stderr


@pytest.mark.parametrize("name", ["PARTIALPOOL_MEMORY_GB", "PARTIALPOOL_THREADS"])
def test_a_setting_that_is_no_number(name, monkeypatch):
    monkeypatch.setenv(name, "8GB")
    with pytest.raises(pp.InputError, match=f"{name} must be a plain number"):
        pp.fit("fade ~ (1 | cell)", pp.example("eight_cells"))


def test_a_containers_memory_is_the_limit(monkeypatch, tmp_path):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text("1000000000\n")
    monkeypatch.setattr(
        memory, "_CONTAINER", [tmp_path / name for name in ("none", "some", "absent")]
    )
    monkeypatch.setattr(memory, "_machine_bytes", memory._machine_bytes.__wrapped__)  # uncached
    assert memory.usable_bytes() == 8e8


def test_the_thread_setting_reaches_blas(monkeypatch):
    monkeypatch.setenv("PARTIALPOOL_THREADS", "3")
    with working(""):
        assert {
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
        } == {3}


@linux
def test_a_full_disk_under_standard_output():
    command = [
        sys.executable,
        "-m",
        "partialpool",
        "fit",
        EXAMPLES / "eight_cells.csv",
        "fade ~ (1 | cell)",
    ]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr == "Error: [Errno 28] No space left on device\n"


def test_compiled_code_follows_its_constants_and_needs_no_sound_cache(tmp_path):
    package = shutil.copytree(
        ROOT / "src/partialpool",
        tmp_path / "partialpool",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (compiled,) = package.rglob("compiled.py")
    module = ".".join(compiled.relative_to(tmp_path).parent.parts)
    (compiled.parent / "outer.py").write_text(
        f"from {module}.compiled import kernel\nfrom {module}.piece import piece\n"
        "@kernel\ndef outer(): return piece()\n"
    )
    code = f"from {module}.outer import outer; print(outer())"
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    (compiled.parent / "piece.py").write_text(
        f"from {module}.compiled import helper\nfrom {module}.constant import VALUE\n"
        "@helper\ndef piece(): return VALUE\n"
    )
    for value in 1, 22:
        (compiled.parent / "constant.py").write_text(f"VALUE = {value}\n")
        assert run(code, cwd=tmp_path, env=environment).stdout == f"{value}\n"
    for ending, kept in ("nbi", 0), ("nbc", 100):  # as a crash leaves them
        for path in (compiled.parent / "__pycache__").glob(f"*.{ending}"):
            path.write_bytes(path.read_bytes()[:kept])
        assert run(code, cwd=tmp_path, env=environment).stdout == "22\n"
    shutil.rmtree(compiled.parent / "__pycache__")
    (
        compiled.parent / "__pycache__"
    ).touch()  # a file, so no folder can be made there, even by root
    homeless = environment | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], os.devnull)
    assert run(code, cwd=tmp_path, env=homeless).stdout == "22\n"


@linux
def test_no_call_hangs_in_a_forked_process():
    code = f"""
import inspect, os, signal
fit = {FIT}
plot, found = fit.plot, fit.check()
design = "y ~ (1 | g)", {{"g": [1, 1, 2, 2], "y": [1, 2, 4, 6]}}
truth = {{"Intercept": 0, "sd": 1, "sigma": 1}}
calls = [fit.__repr__, fit._repr_html_, plot.forest, plot.checks, found.__repr__, found.plot, fit.draws]
calls += [lambda: fit.notes, lambda: fit.probability(2), lambda: pp.joint_density(*design)]
calls += [lambda: pp.simulate(*design, truth), lambda: pp.study(*design, truth), lambda: pp.funnel(*design)]
if not (child := os.fork()):
    signal.alarm(20)
    for call in calls:
        try:
            print("answered", call(), flush=True)
        except RuntimeError as error:
            assert "spawn" in str(error)
    os._exit(0)
print(os.waitpid(child, 0)[1])"""
    assert run(code).stdout == "0\n"


def test_a_study_runs_inside_a_pools_worker(tmp_path):
    (script := tmp_path / "pooled.py").write_text("""
import multiprocessing, partialpool as pp
def rows(_):
    design, truth = {"g": range(5)}, {"Intercept": 0, "sd": 1}
    return len(pp.study("y | se(1) ~ (1 | g)", design, truth, replicates=80).table)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(rows, [0]))""")
    environment = os.environ | {"PARTIALPOOL_THREADS": "2"}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert done.stdout == "[5]\n", done.stderr


def test_reports_in_two_threads_never_touch_the_hosts_settings(tmp_path):
    import matplotlib

    fit = pp.fit("fade ~ (1 | cell)", pp.example("eight_cells"))
    before, blas = dict.copy(matplotlib.rcParams), threadpool_info()
    with ThreadPoolExecutor(2) as pool:
        reports = [pool.submit(fit.report, tmp_path / f"{name}.html") for name in "ab"]
        while wait(reports, timeout=0.02).not_done:
            assert dict.copy(matplotlib.rcParams) == before
    assert [report.result() for report in reports] == [None, None]
    assert threadpool_info()[: len(blas)] == blas


def test_limits_on_blas_that_overlap_are_undone():
    with threadpool_limits(2):
        first, second = one_blas_thread(True), one_blas_thread(True)
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        assert {
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
        } == {2}


def test_kernels_run_as_python_where_numba_is_switched_off():
    rows = {"g": [*"aaabbbccc"], "t": [1, 2, 4] * 3, "y": [1, 0, 2, 5, 3, 9, 2, 4, 1]}
    calls = [("y ~ (1 | g)", {"family": "poisson"}), ("y ~ rw(t | g)", {})]
    code = f"for formula, options in {calls}: print(pp.fit(formula, {rows}, **options).population()['median'][0])"
    printed = run(code, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}).stdout.split()
    expected = [
        pp.fit(formula, rows, **options).population()["median"][0] for formula, options in calls
    ]
    assert list(map(float, printed)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["ordinal", "negative-binomial", "beta-binomial", "gamma"])
def test_a_summary_of_plain_labels_is_plain_ascii(family):
    left = "y | trials(9)" if family == "beta-binomial" else "y"
    fit = pp.fit(
        f"{left} ~ (1 | g)", {"g": [*range(15)] * 4, "y": [1, 2, 4, 3] * 15}, family=family
    )
    assert f"{fit} {fit.loo()} {fit.check()}".isascii()


def refused(call, words):
    with pytest.raises(pp.InputError, match=words):
        call()


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::partialpool.ExtrapolationWarning")
def test_many_ages_take_no_more_memory_than_a_few():
    cells, ages = pp.example("twelve_cells"), list(range(1, 301))
    curves = pp.fit("capacity ~ cycle + (1 | cell)", cells)
    lives = pp.fit("capacity ~ (1 | cell)", cells, family="lognormal")
    for life in (partial(curves.life, "cycle", 900), lives.life):
        assert peak_bytes(partial(life, ages=ages)) < 1.5 * peak_bytes(partial(life, ages=[9]))


def test_what_is_too_large_is_refused_before_it_fills_the_memory(tmp_path, monkeypatch):
    import xlsxwriter

    monkeypatch.setattr(files, "MAX_UNPACKED", 100_000_000)
    (packed := tmp_path / "long.csv.gz").write_bytes(gzip.compress(b"a,1\n" * 1_000_000) * 30)
    with xlsxwriter.Workbook(sheet := tmp_path / "stray.xlsx") as book:
        cells = book.add_worksheet()
        cells.write_row(0, 0, ["g", "y"]), cells.write("BZ900000", "x")
    levels = {"g": [*range(900)] * 3, "y": range(2700)}
    fit = pp.fit("fade ~ (1 | cell)", pp.example("eight_cells"))
    for call, words in [
        (partial(pp.fit, "y ~ (1 | g)", packed), "more than the limit"),
        (partial(pp.fit, "y ~ (1 | g)", sheet), "BZ900000"),
        (partial(pp.fit, "y ~ 1; sigma ~ factor(g)", levels), "900 coefficients"),
        (partial(fit.to_arviz, 10**9), "fewer draws"),
    ]:
        assert peak_bytes(partial(refused, call, words)) < 80e6
