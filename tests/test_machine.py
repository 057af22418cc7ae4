"""The machine around a fit: its limits, its disks and its processes."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import EXAMPLES, ROOT
from threadpoolctl import threadpool_info

import partialpool as pp
from partialpool.data import memory
from partialpool.numerics.work import working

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


def test_compiled_code_follows_its_helpers_and_needs_no_cache(tmp_path):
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
    for value in 1, 22:
        (compiled.parent / "piece.py").write_text(
            f"from {module}.compiled import helper\n@helper\ndef piece(): return {value}\n"
        )
        assert run(code, cwd=tmp_path, env=environment).stdout == f"{value}\n"
    shutil.rmtree(compiled.parent / "__pycache__")
    (
        compiled.parent / "__pycache__"
    ).touch()  # a file, so no folder can be made there, even by root
    homeless = environment | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], os.devnull)
    assert run(code, cwd=tmp_path, env=homeless).stdout == "22\n"
