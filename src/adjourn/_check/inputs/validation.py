"""Making sure that the files with nothing to analyse do parse: most of the work in a large tree."""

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
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parents_end.close()  # or a send to a dead parent could block for ever
    with contextlib.suppress(OSError):
        pipe.send(_problems(sources))


def _start(sources: list[Source], stack: contextlib.ExitStack) -> Callable[[], list[Problem]]:
    """A share whose worker cannot start, or dies, is done in this process after all."""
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
    """Validate while the block runs, on other cores where that pays, and add to `problems`."""
    size = sum(len(source.text) for source in sources)
    count = min(size // _CHARACTERS_PER_WORKER, (os.cpu_count() or 1) - 1, _MAX_WORKERS)
    with contextlib.ExitStack() as stack:
        results = [_start(sources[index::count], stack) for index in range(count)]
        yield
        problems += (
            [each for result in results for each in result()] if count else _problems(sources)
        )
