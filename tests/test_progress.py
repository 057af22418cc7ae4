import os
import select
import signal
import subprocess
import sys

import pytest
from helpers import EXAMPLES

pty = pytest.importorskip("pty")


def run_on_terminal(command, interrupt_at=None, **settings):
    """The exit code, and all that stderr showed."""
    terminal, child_end = pty.openpty()
    environment = os.environ | {"TERM": "xterm"} | settings
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=child_end, env=environment)
    shown = b""
    if interrupt_at:
        while interrupt_at not in shown and select.select([terminal], [], [], 60)[0]:
            shown += os.read(terminal, 4096)
        child.send_signal(signal.SIGINT)
    code = child.wait(60)
    while select.select([terminal], [], [], 0)[0]:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    os.close(child_end)
    return code, shown


def test_long_work_shows_a_bar_and_stops_on_ctrl_c():
    script = (
        "import partialpool.numerics.work as w; w.QUIET_SECONDS = 0;"
        "from partialpool.cli.main import main; main()"
    )
    arguments = [EXAMPLES / "twelve_cells.csv", "capacity ~ (cycle + I(cycle^2) | cell)"]
    command = [sys.executable, "-c", script, "fit", *arguments, "--tolerance", "1e-6"]
    code, shown = run_on_terminal(command, interrupt_at=b"Fitting")
    assert code == 130
    assert b"Fitting" in shown
    assert b"Traceback" not in shown
    assert b"\x1b[?25h" in shown  # the cursor is back


def test_a_terminal_is_told_of_a_compile_only_the_first_time(tmp_path):
    script = (
        "import numpy as np; from partialpool.numerics.masses import random_places;"
        "random_places(np.ones((1, 3)), np.ones((1, 1, 3)), np.zeros(1, int), np.random.default_rng())"
    )
    command = [sys.executable, "-c", script]
    first, second = (run_on_terminal(command, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first[1].count(b"Compiling") == 1
    assert second == (0, b"")
