"""Long work in chunks: threads, and a progress bar on a terminal."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from partialpool.errors import InputError, quoted
from partialpool.numerics import costs

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK = 1 << 15  # numbers in one temporary array, so that a few of them stay in cache
QUIET_SECONDS = 1.5  # so that the bar is drawn within two
_WORTH_A_PROCESS = 40  # the fewest items for which a worker process is started

_worker = threading.local()


def setting(name: str) -> float | None:
    """A positive number from the environment."""
    if not (text := os.environ.get(name, "").strip()):
        return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{name} must be a plain number above zero, such as 8; not {quoted(text)}.")


def thread_count() -> int:
    if threads := setting("PARTIALPOOL_THREADS"):
        return max(1, int(threads))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Fork:
    """Polars's threads don't survive a fork, and its next call in the child would wait for ever."""

    had_threads = False  # whether Polars's were running at the latest fork
    spoilt = False  # whether this process descends from such a fork

    def before(self) -> None:
        with suppress(OSError):
            names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
            self.had_threads = any(name.startswith(("polars", "async-executor")) for name in names)

    def in_child(self) -> None:
        self.spoilt |= self.had_threads


_fork = _Fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_fork.before, after_in_child=_fork.in_child)


def chunks(total: int, size: float) -> list[slice]:
    """Slices of about equal length, at most `size`, that cover range(total)."""
    count = max(1, -(-total // max(1, int(size))))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def batches(count: int, cost: float, most: float) -> list[slice]:
    """Of nodes that each have this cost: two at least, where that is worth a second thread."""
    worth_splitting = count * cost > costs.BATCH
    size = (count + 1) // 2 if worth_splitting else count
    return chunks(count, min(most, size))


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """By process, because a fork leaves the threads behind."""
    return ThreadPoolExecutor(threads, thread_name_prefix="partialpool")


def one_blas_thread(wanted: bool) -> AbstractContextManager[object]:
    """BLAS's threads spin while they wait, which starves ours."""
    return _blas_threads(1) if wanted else nullcontext()


class _BlasLimits:
    """BLAS's threads are set for the whole process, so calls that overlap must restore them only once."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.counts: list[int] = []  # the limits now asked for, of which the least holds
        self.applied: tuple[int | None, bool] | None = None
        self.undo = ExitStack()

    def _apply(self) -> None:
        limit = min(self.counts, default=None)
        # SciPy has a BLAS of its own, so the controller is made anew once that has loaded.
        scipy_loaded = "scipy.linalg" in sys.modules
        if self.applied == (limit, scipy_loaded):
            return
        self.applied = limit, scipy_loaded
        self.undo.close()
        if limit:
            self.undo.enter_context(_controller(scipy_loaded).limit(limits=limit, user_api="blas"))

    @contextmanager
    def __call__(self, count: int) -> Iterator[None]:
        with self.lock:
            self.counts.append(count)
            self._apply()
        try:
            yield
        finally:
            with self.lock:
                self.counts.remove(count)
                self._apply()


_blas_threads = _BlasLimits()


@cache
def _controller(scipy_loaded: bool) -> ThreadpoolController:
    """The argument is only the cache's key."""
    return ThreadpoolController()


class _Bar:
    """Appears once the work has taken a while. A timer shows it, so no step has to."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.done = 0
        self.total: int | None = None
        self.display: Progress | None = None
        self.timer = threading.Timer(QUIET_SECONDS, self._show)
        self.timer.start()

    def _show(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        display = Progress(console=Console(stderr=True), transient=True)
        self.task = display.add_task(self.label, total=self.total, completed=self.done)
        display.start()
        self.display = display

    def update(self, done: int, total: int | None) -> None:
        is_new_stage = done < self.done  # whose pace is its own
        self.done = done
        self.total = total
        if self.display is not None:
            if is_new_stage:
                self.display.reset(self.task)
            self.display.update(self.task, completed=done, total=total)

    def close(self) -> None:
        self.timer.cancel()
        self.timer.join()
        if self.display is not None:
            self.display.stop()


_bar: ContextVar[_Bar | None] = ContextVar("bar", default=None)


def refuse_fork() -> None:
    if _fork.spoilt:
        raise RuntimeError(
            "partialpool can't run in a process that was forked after Polars had started. Use "
            "multiprocessing.get_context('spawn').Pool(), under an `if __name__ == '__main__':` guard."
        )


@cache
def _keep_freed_memory() -> None:
    """Otherwise each temporary array gets fresh pages, which can take a third of a small fit's time.

    glibc reuses freed blocks up to the largest size that it has yet been given back, to at most 32 MiB.
    This one is never written to, so it takes no memory.
    """
    np.empty(31 << 20, np.uint8)


@contextmanager
def working(label: str) -> Iterator[None]:
    """Around each thing that a user asks for."""
    refuse_fork()
    _keep_freed_memory()
    if limited := setting("PARTIALPOOL_THREADS"):
        import_module("scipy.linalg")  # so that its BLAS is limited too
    with _blas_threads(thread_count()) if limited else nullcontext(), _progress(label):
        yield


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _progress(label: str) -> Iterator[None]:
    """Show the progress of the `each` calls within, if stderr is a terminal."""
    if _bar.get() is not None or not on_terminal():
        yield
        return
    bar = _Bar(label)
    token = _bar.set(bar)
    try:
        yield
    finally:
        _bar.reset(token)
        bar.close()


def advance(done: int = 0, total: int | None = None) -> None:
    """Moves the bar. Without a total it only shows that work goes on."""
    if (bar := _bar.get()) is not None:
        bar.update(done, total)


@contextmanager
def one_thread() -> Iterator[None]:
    """For a task that runs beside others: `each` within it uses no threads and moves no bar."""
    was_busy = getattr(_worker, "busy", False)
    token = _bar.set(None)
    _worker.busy = True
    try:
        yield
    finally:
        _worker.busy = was_busy
        _bar.reset(token)


def each(
    task: Callable[[Item], Result], items: Sequence[Item], threads: bool = True
) -> list[Result]:
    """`task` on every item, in order. Only the outermost call with several items uses threads."""
    if len(items) <= 1 or getattr(_worker, "busy", False):
        return [task(item) for item in items]
    error_state = np.geterr()  # which a worker thread does not inherit
    threads = threads and thread_count() > 1

    def run(item: Item) -> Result:
        _worker.busy = True
        with np.errstate(**error_state):
            return task(item)

    bar = _bar.get()
    token = _bar.set(None)
    futures = []
    results = []
    try:
        with one_blas_thread(threads):
            if threads:
                pool = _pool(os.getpid(), thread_count())
                futures = [pool.submit(run, item) for item in items]
            for result in (future.result() for future in futures) if threads else map(task, items):
                results.append(result)
                if bar is not None:
                    bar.update(len(results), len(items))
    finally:
        _bar.reset(token)
        for future in futures:  # so that Ctrl-C waits for one chunk only
            future.cancel()
    return results


def in_processes(task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As `each`, for work that holds the GIL. The workers neither fork nor import the user's script."""
    import multiprocessing  # only studies need it

    workers = min(thread_count(), len(items) // _WORTH_A_PROCESS)
    if multiprocessing.current_process().daemon:  # a pool's worker may have no children
        workers = 1
    results: list[Result] = []
    with ExitStack() as stack:
        outcomes: Iterable[Result] = map(task, items)
        if workers > 1:
            from loky import ProcessPoolExecutor

            single_threaded = dict.fromkeys(("PARTIALPOOL_THREADS", "POLARS_MAX_THREADS"), "1")
            pool = ProcessPoolExecutor(workers, env=single_threaded)
            stack.callback(pool.shutdown, kill_workers=True)
            outcomes = pool.map(task, items, chunksize=10)
        bar = _bar.get()
        stack.enter_context(one_thread())
        for result in outcomes:
            results.append(result)
            if bar is not None:
                bar.update(len(results), len(items))
    return results
