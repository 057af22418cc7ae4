"""Runs a function in worker processes, for work that holds the GIL.

Unlike multiprocessing it neither forks, which Polars can't survive, nor imports the user's
script again, so that script needs no main guard.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from partialpool.work import advance, one_thread, thread_count

Common = TypeVar("Common")
Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST = 40  # items that repay starting a worker


def serve() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        function, common = pickle.load(source)
        while True:
            pickle.dump(function(common, pickle.load(source)), sink)
            sink.flush()


def _feed(
    worker: "subprocess.Popen[bytes]", job: bytes, waiting: list[Any], done: dict[Any, Any]
) -> None:
    """Takes items from the far end. One that is lost with its worker is done by the caller."""
    assert worker.stdin is not None
    assert worker.stdout is not None
    with suppress(IndexError, EOFError, OSError, ValueError, pickle.UnpicklingError):
        worker.stdin.write(job)
        while True:
            item = waiting.pop()
            pickle.dump(item, worker.stdin)
            worker.stdin.flush()
            done[item] = pickle.load(worker.stdout)


def in_processes(
    function: Callable[[Common, Item], Result], common: Common, items: Iterable[Item]
) -> list[Result]:
    """function(common, item) for each item, in order. The caller works too, from the front."""
    items = list(items)
    waiting, job = items.copy(), pickle.dumps((function, common))
    done: dict[Item, Result] = {}
    alone = dict.fromkeys(
        ("PARTIALPOOL_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1"
    )
    environment = os.environ | alone | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    workers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        for _ in range(min(thread_count() - 1, len(items) // _FEWEST))
    ]

    try:
        for worker in workers:
            threading.Thread(target=_feed, args=(worker, job, waiting, done), daemon=True).start()
        for item in items:
            if item not in done:
                with suppress(ValueError):
                    waiting.remove(item)
                with one_thread():
                    done[item] = function(common, item)
                advance(len(done), len(items))
    finally:
        for worker in workers:
            worker.kill()
            with suppress(OSError), worker:  # closes its pipes
                pass
    return [done[item] for item in items]
