"""Reads Python stacks, live or from a faulthandler dump, and finds the user's own lines in them.

Each source file has an *owner*: the user, a framework (any other installed package), torch, Python
or adjourn. Messages use that to name the user's line and not one deep inside torch.

A rank reads its own live stacks, from any thread. A dump serves for a process that has crashed or
cannot answer, and is read by another process.
"""

import functools
import glob
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from adjourn._os import internals
from adjourn._os.errors import suppress_system_errors
from adjourn._os.threads import poll

USER, FRAMEWORK, TORCH, PYTHON, OURS = "user", "framework", "torch", "python", "ours"

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_PYTHONPATH = [
    os.path.join(os.path.abspath(folder), "")
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if folder
]
PRIVATE = PACKAGE + "_"  # all of the package but the adapters for frameworks
STARTS_PROGRAM = os.path.join(PACKAGE, "_launch", "script", "run.py")
_SHOWN_FRAMES = 12


class Frame(NamedTuple):
    """One line of a stack, as plain data that keeps none of the program's objects alive."""

    file: str
    line: int
    function: str

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def owner(self) -> str:
        return owner_of(self.file)

    def __str__(self) -> str:
        return f"{installed_name(self.file) or self.file}:{self.line} in {self.function}"


class Instruction(NamedTuple):
    """The position of one bytecode instruction, which is finer than a line."""

    code: CodeType
    offset: int


Stack = Sequence[Frame]  # outermost first


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Returns the packages and modules that `pip install --target` or its like has put here."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with suppress_system_errors(), open(record, errors="replace") as lines:
            names.update(re.split("[/,]", line, maxsplit=1)[0] for line in lines)
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def installed_name(file: str) -> str | None:
    """Returns a name like `torch/nn/module.py` for a file of an installed package, or None."""
    match = _INSTALLED.match(file)
    if match:
        return match[1]
    for folder in _PYTHONPATH:
        name = file.removeprefix(folder)
        if name != file and name.partition(os.sep)[0] in _installed_in(folder):
            return name
    root = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "")
    return "torch" + file[len(root) :] if root and file.startswith(root + os.sep) else None


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> str:
    """Returns whose code a file is: USER, FRAMEWORK, TORCH, PYTHON or OURS."""
    if file.startswith(PACKAGE):
        return OURS
    if name := installed_name(file):
        return TORCH if name.startswith("torch/") else FRAMEWORK
    if file.startswith(_STDLIB):
        return PYTHON
    is_console_script = os.path.basename(os.path.dirname(file)) == "bin" and not file.endswith(
        ".py"
    )
    return FRAMEWORK if is_console_script else USER


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame and then its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frame(frame: FrameType, line: int | None) -> Frame:
    return Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)


def of_frame(frame: FrameType | None) -> Stack:
    return [_frame(each, each.f_lineno) for each in outwards(frame)][::-1]


def of_traceback(trace: TracebackType | None) -> Stack:
    """Returns the whole stack at the raise, with the callers of the frame that caught it."""
    inner = [_frame(frame, line) for frame, line in traceback.walk_tb(trace)]
    return [*of_frame(trace.tb_frame.f_back if trace else None), *inner]


def here() -> Stack:
    return of_frame(internals.frame(1))


def of_thread(thread: int | None) -> Stack:
    return of_frame(internals.frames_by_thread().get(thread or 0))


def positions(frame: FrameType | None) -> list[Instruction]:
    """Returns the instruction that each frame of the stack is at, innermost first.

    Unlike frames, these keep none of the user's objects alive.
    """
    return [Instruction(each.f_code, each.f_lasti) for each in outwards(frame)]


def import_depth(frame: FrameType | None) -> int:
    """Returns how many imports are under way on this stack."""
    return sum(map(internals.is_import, outwards(frame)))


def is_in_debugger(frame: FrameType | None) -> bool:
    """Whether the stack is paused in a debugger.

    It knows pdb, those that are built on it or on `bdb`, and pydevd, of PyCharm and VS Code.
    """
    modules = (str(each.f_globals.get("__name__")) for each in outwards(frame) if _is_paused(each))
    return any(name in ("bdb", "pdb") or "pydevd" in name for name in modules)


def _is_paused(frame: FrameType) -> bool:
    """Whether this may be a function in which a debugger waits for the user.

    A program that merely runs under a debugger has other frames of that debugger beneath it.
    """
    return frame.f_code.co_name.startswith(("dispatch_", "interaction", "do_wait_suspend"))


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """Returns the installed package that holds this file, or that this console script calls."""
    if name := installed_name(file):
        return name.partition("/")[0].removesuffix(".py")
    try:
        with open(file, errors="replace") as script:
            text = script.read(4096)
    except OSError:
        return None
    found = re.search(r"^from (\w+)\S* import (\w+)$.*sys\.exit\(\2\b", text, re.M | re.S)
    return found[1] if found else None


def _of_program(stack: Stack) -> Stack:
    """Returns the stack without our frames, and without the command beneath a forked rank."""
    start = next((index for index, f in enumerate(stack) if f.file == STARTS_PROGRAM), 0)
    return [f for f in stack[start:] if f.owner != OURS and not f.file.startswith("<frozen")]


def user_frames(stack: Stack) -> Stack:
    """Returns the user's frames. In a program that is itself installed, those of its package."""
    stack = _of_program(stack)
    own = [frame for frame in stack if frame.owner == USER]
    installed = [frame for frame in stack if frame.owner == FRAMEWORK]
    if not installed or any(frame.file != "<string>" for frame in own):
        return own
    package = package_of(installed[0].file)
    return own + [frame for frame in installed if package_of(frame.file) == package]


def _innermost(stack: Stack, *owners: str) -> Frame | None:
    return next((frame for frame in reversed(_of_program(stack)) if frame.owner in owners), None)


def location(stack: Stack) -> str:
    """Returns `file.py:LINE` for the user's innermost frame, or torch's if there is none."""
    frame = own[-1] if (own := user_frames(stack)) else _innermost(stack, TORCH)
    return frame.location if frame else ""


def framework_location(stack: Stack) -> str:
    """Returns the framework's innermost line, if the user's code has called into one, or ""."""
    frame = _innermost(stack, USER, FRAMEWORK)
    if frame and frame not in user_frames(stack):
        return f"{installed_name(frame.file)}:{frame.line}"
    return ""


def summary_lines(stack: Stack) -> tuple[str, ...]:
    """Returns a stack's lines for a message: the user's frames, and the last few of the rest."""
    frames, own = _of_program(stack), set(user_frames(stack))
    kept = [*(frame for frame in frames[:-4] if frame in own), *frames[-4:]]
    return tuple(str(frame) for frame in kept[-_SHOWN_FRAMES:])


def from_fault_dump(text: str, thread: int | None) -> Stack:
    """Returns one thread's stack, from what `faulthandler` wrote last. None is for any thread."""
    blocks = re.split(r"^(?:(?:Current t|T)hread 0x|Stack )", text, flags=re.MULTILINE)[1:]
    for block in reversed(blocks):
        if thread is None or block.lstrip("0").startswith(f"{thread:x}"):
            found = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', block, flags=re.MULTILINE)
            return [Frame(file, int(line), function) for file, line, function in reversed(found)]
    return []


def dump_size(path: str) -> int | None:
    """Returns the size of a dump file, which is where the next stack will start, or None."""
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def read_dump(path: str, thread: int | None, start: int = 0) -> Stack:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            text = file.read(1 << 20).decode(errors="replace")
    except OSError:
        return []
    return from_fault_dump(text, thread)


def wait_for_dump(path: str, start: int, seconds: float) -> Stack:
    """Returns the stack that is being written from `start` on, once it has stopped growing."""
    seen: list[Stack] = [[]]

    def settled() -> bool:
        seen.append(read_dump(path, None, start))
        return bool(seen[-1]) and seen[-1] == seen[-2]

    poll(settled, seconds, 0.01)
    return seen[-1]
