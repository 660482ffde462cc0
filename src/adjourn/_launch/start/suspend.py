"""Ctrl-Z. The ranks have sessions of their own, so the terminal stops only the launcher."""

import os
import signal
from collections.abc import Callable, Iterable

from adjourn._os.processes import Process

_ROUNDS = 5  # a process may fork just before it stops


def pass_on(find: Callable[[], Iterable[Process]]) -> None:
    """From now on, SIGTSTP stops what `find` gives, for as long as this process is stopped."""

    def suspend(number: int, frame: object) -> None:
        stopped: set[Process] = set()
        for _ in range(_ROUNDS):
            running = {each for each in find() if each.state() != "T"} - stopped
            if not running:
                break
            for process in running:
                process.send(signal.SIGSTOP)
            stopped |= running
        os.kill(os.getpid(), signal.SIGSTOP)
        for process in stopped:
            process.send(signal.SIGCONT)

    if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, suspend)
