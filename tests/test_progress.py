import os
import select
import signal
import subprocess
import sys

import pytest
from helpers import EXAMPLES

pty = pytest.importorskip("pty")


def test_long_work_shows_a_bar_and_stops_on_ctrl_c():
    terminal, child_end = pty.openpty()
    script = (
        "import partialpool.numerics.work as w; w.QUIET_SECONDS = 0;"
        "from partialpool.cli.main import main; main()"
    )
    arguments = [EXAMPLES / "twelve_cells.csv", "capacity ~ (cycle + I(cycle^2) | cell)"]
    command = [sys.executable, "-c", script, "fit", *arguments, "--tolerance", "1e-6"]
    environment = os.environ | {"TERM": "xterm"}
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=child_end, env=environment)
    shown = b""
    while b"Fitting" not in shown and select.select([terminal], [], [], 60)[0]:
        shown += os.read(terminal, 4096)
    child.send_signal(signal.SIGINT)
    assert child.wait(60) == 130
    while select.select([terminal], [], [], 0)[0]:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    os.close(child_end)
    assert b"Fitting" in shown
    assert b"Traceback" not in shown
    assert b"\x1b[?25h" in shown  # the cursor is back
