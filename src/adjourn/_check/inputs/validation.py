"""Looks for syntax errors in the files that `adjourn check` has no reason to analyse.

In a large tree that is most of the work, so forked workers do it while the command's own process
analyses the other files.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from adjourn._check.findings import Problem, Unreadable
from adjourn._check.inputs.source import Source

_CHARACTERS_PER_WORKER = 4 << 20  # about half a second of parsing
_MAX_WORKERS = 4


def _problems(sources: list[Source]) -> list[Problem]:
    problems = []
    for source in sources:
        try:
            source.validate()
        except Unreadable as error:
            problems.append(error.at(source.path))
    return problems


def _work(sources: list[Source], pipe: Connection, parents_end: Connection) -> None:
    """Runs in a forked worker: validates its share of the files, and sends back the problems."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parents_end.close()  # or a send to a dead parent could block for ever
    with contextlib.suppress(OSError):  # the parent has gone
        pipe.send(_problems(sources))


def _start(sources: list[Source], stack: contextlib.ExitStack) -> Callable[[], list[Problem]]:
    """Forks a worker for these files, and returns a function that waits for its problems.

    If the worker cannot start, or dies, that function validates the files in this process.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)
    stack.enter_context(ours)
    with theirs, contextlib.suppress(OSError, ValueError):  # no fork: we do the work ourselves
        worker = multiprocessing.get_context("fork").Process(
            target=_work, args=(sources, theirs, ours)
        )
        worker.start()
        stack.callback(worker.join)
        stack.callback(worker.kill)

    def result() -> list[Problem]:
        try:
            return ours.recv()
        except EOFError:
            return _problems(sources)

    return result


@contextlib.contextmanager
def meanwhile(sources: list[Source], problems: list[Problem]) -> Iterator[None]:
    """Validates the files while the block runs, and adds their errors to `problems` after it.

    With too little text to be worth a worker, it validates them in this process after the block.
    """
    size = sum(len(source.text) for source in sources)
    count = min(size // _CHARACTERS_PER_WORKER, (os.cpu_count() or 1) - 1, _MAX_WORKERS)
    with contextlib.ExitStack() as stack:
        results = [_start(sources[index::count], stack) for index in range(count)]
        yield
        problems += (
            [each for result in results for each in result()] if count else _problems(sources)
        )
