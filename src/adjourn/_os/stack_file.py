"""The file to which `faulthandler` writes a process's stack, at a crash or upon a signal."""

import os

from adjourn._os import frames
from adjourn._os.threads import poll


def size(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def read(path: str, thread: int | None, start: int = 0) -> frames.Stack:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            text = file.read(1 << 20).decode(errors="replace")
    except OSError:
        return []
    return frames.from_fault_dump(text, thread)


def wait_for(path: str, start: int, seconds: float) -> frames.Stack:
    """The stack that is about to be written from `start` on."""
    seen: list[frames.Stack] = [[]]

    def settled() -> bool:
        seen.append(read(path, None, start))
        return bool(seen[-1]) and seen[-1] == seen[-2]

    poll(settled, seconds, 0.01)
    return seen[-1]
