"""Tells whether a rank is in the middle of saving a file, which an exception would ruin.

An open file proves nothing, since logs stay open for the whole job. So the thread's stack must show
a save as well: a function such as `torch.save`, a statement that writes, or the block of a `with
open(path, "wb")` that does not hold the training itself. To take something else for a save only
costs time.

`async_raise.py` asks from its signal handler on the main thread, and from other threads on a copy
of the watch.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from types import FrameType

from adjourn._model.timeouts import LONGEST_SAVE_SECONDS
from adjourn._os import frames, internals, source_code, threads, writers
from adjourn._torch import waits

_SAVES = re.compile(
    r"_*(\w+_)?(save|dump)(?!\w*(loop|worker|thread|for_backward))\w*"
    r"|write_(text|bytes|table)|to_(csv|json|parquet|pickle)|tofile|copyfile(obj)?"
)
_WRITES = re.compile(rf"{_SAVES.pattern}|write\w*|flush|fsync|close|open")
_TRAINS = re.compile(
    r"backward|step|fit|main|\w*train\w*|barrier|broadcast\w*|(all_)?(reduce|gather)\w*"
)
_MODE_THAT_OVERWRITES = re.compile(r"[wx][bt+]*(:\w+)?|r[bt]?\+[bt]?")


class SaveWatch:
    """Follows the main thread's saving after a failure, from one look at its stack to the next."""

    def __init__(self) -> None:
        self._call: FrameType | None = None  # of the outermost function that saves

    def is_saving(self, innermost: FrameType | None) -> bool:
        """Returns whether the stack that ends in `innermost` is saving.

        A function that was seen saving counts until it returns, so that it can go on to its next
        file.
        """
        stack, earlier, self._call = list(frames.outwards(innermost)), self._call, None
        if _waits_for_peers(innermost):  # the failure must end that wait
            return False
        if earlier not in stack and not (writers.is_overwriting() and any(map(_writes, stack))):
            return False
        self._call = next((each for each in reversed(stack) if _is_saver(each)), None)
        return True


def wait_for_other_threads() -> None:
    """Waits for saves on other threads. A failed rank's exit would cut a daemon's save short."""

    def is_saving() -> bool:
        stacks = map(frames.outwards, internals.frames_by_thread().values())
        savers = (each for stack in stacks for each in stack if _is_saver(each))
        # A function of the user's may have such a name, and yet run for the whole job.
        in_library = any(frames.owner_of(f.f_code.co_filename) != frames.USER for f in savers)
        return in_library and writers.is_overwriting()

    threads.poll(lambda: not is_saving(), LONGEST_SAVE_SECONDS)


def _waits_for_peers(frame: FrameType | None) -> bool:
    is_in_collective = waits.is_with_peers(waits.call(frames.of_frame(frame)))
    return is_in_collective or waits.kind(frame) == waits.HANDLE


def _is_saver(frame: FrameType) -> bool:
    """Whether the frame's function is named like one that saves, and is not ours."""
    code = frame.f_code
    return bool(_SAVES.fullmatch(code.co_name)) and frames.owner_of(code.co_filename) != frames.OURS


def _writes(frame: FrameType) -> bool:
    """Whether the frame is a saver, is at a statement that writes, or is in a short file block.

    That is a block which has a file open to overwrite it, and calls nothing that looks like
    training.
    """
    code = frame.f_code
    if _is_saver(frame):
        return True
    # Parsing a file takes tens of milliseconds, so most frames are ruled out without that.
    is_program = frames.owner_of(code.co_filename) in (frames.USER, frames.FRAMEWORK)
    modes = (each for each in code.co_consts if isinstance(each, str))
    if not is_program or not (_any(_WRITES, code.co_names) or _any(_MODE_THAT_OVERWRITES, modes)):
        return False
    around = source_code.statements_around(
        frames.Frame(code.co_filename, frame.f_lineno or 0, code.co_name)
    )
    if not around:
        return False
    if not hasattr(around[-1], "body") and _any(_WRITES, _called([around[-1]])):
        return True
    return any(not _any(_TRAINS, _called(block)) for block in _blocks_with_a_file(around))


def _blocks_with_a_file(around: list[ast.AST]) -> Iterator[list[ast.AST]]:
    """Yields each run of statements from a file's opening to its closing that holds the line."""
    for outer, inner in zip(around, [*around[1:], None], strict=True):
        if isinstance(outer, ast.With) and _opens_to_overwrite(outer.items):
            yield [outer]
        for _, body in ast.iter_fields(outer):
            if isinstance(body, list) and inner in body:
                at = body.index(inner)
                for start, each in enumerate(body[: at + 1]):
                    if isinstance(each, ast.Assign) and _opens_to_overwrite([each]):
                        ends = (start + n for n in _closings(each, body[start:]))
                        if (end := next((n for n in ends if n >= at), None)) is not None:
                            yield body[start : end + 1]


def _closings(opening: ast.Assign, body: list[ast.AST]) -> Iterator[int]:
    """Yields the positions of the statements that close this file, or something that wraps it."""
    names = _names(opening.targets)
    for position, each in enumerate(body):
        if isinstance(each, ast.Assign) and names & _names([each.value]):
            names |= _names(each.targets)
        if names & _names(call for call in _calls([each]) if _name(call) == "close"):
            yield position


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _called(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(_name, _calls(nodes)))


def _opens_to_overwrite(nodes: Iterable[ast.AST]) -> bool:
    """Whether any call here is like `open(path, "wb")`, `path.open("w")` or `File(mode="w")`."""
    given = (v for c in _calls(nodes) for v in (*c.args, *(each.value for each in c.keywords)))
    return _any(_MODE_THAT_OVERWRITES, (str(v.value) for v in given if isinstance(v, ast.Constant)))


def _any(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    return any(map(pattern.fullmatch, names))
