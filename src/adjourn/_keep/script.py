"""Finds out where the user's script is: its frames, their statements, and the loops around those.

It reads the running frames and their source. Code may be edited between two runs, so a statement is
named by its function and its source text, and never by its line number. This runs in a rank, and
imports no torch.
"""

import ast
import contextlib
import copy
import ctypes
import dataclasses
import functools
import inspect
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

from adjourn._os import frames, internals, source_code
from adjourn._os.frames import Frame

_OPTIONS = "step", "every", "folder"  # of `keep()`; they do not tell one training from another
_DESCRIBED_ITEMS, _DESCRIBED_DEPTH = 64, 3
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE  # so one call may have several callers


class Loop(NamedTuple):
    """A `for` or `while` statement of the script. It `is_resumed` if its head calls `resume()`."""

    node: ast.For | ast.While
    variables: tuple[str, ...]  # the targets of a `for`, or what the test of a `while` reads
    is_resumed: bool

    @property
    def is_for(self) -> bool:
        return isinstance(self.node, ast.For)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The statement that a frame is running, with what the source says of the code around it."""

    code: CodeType
    offset: int
    line: int
    function: ast.AST | None  # the function or module around it; None if there is no source
    statement: ast.AST | None
    text: str
    name: str  # tells it from the function's other statements
    around_keep: tuple[Loop, ...]  # the loops around it that are also around `keep()`
    loops: tuple[Loop, ...]  # the others, outermost first

    @functools.cached_property
    def live(self) -> frozenset[str]:
        """The variables that the frame may read from here on, before it assigns them."""
        return source_code.live_names(self.code, self.offset)

    @functools.cached_property
    def assigned(self) -> frozenset[str]:
        """The variables that its loops assign."""
        return self._assigned(0, 0, attributes=False)

    @functools.cached_property
    def assigned_late(self) -> frozenset[str]:
        """The variables that its loops assign in the innermost one, or below that one."""
        return self._assigned(0, self.loops[-1].node.lineno, False) if self.loops else frozenset()

    @functools.cached_property
    def assigned_below(self) -> frozenset[str]:
        """The variables and attributes that the rest of this turn assigns."""
        return self._assigned(-1, self.line + 1, attributes=True)

    def _assigned(self, loop: int, first_line: int, attributes: bool) -> frozenset[str]:
        """Returns the names that `loops[loop]` assigns from `first_line` on."""
        nodes = ast.walk(self.loops[loop].node) if self.loops else ()
        return _stored((n for n in nodes if getattr(n, "lineno", 0) >= first_line), attributes)

    def stores(self, first_line: int) -> tuple[frozenset[str], frozenset[str]]:
        """Returns what its function assigns outside of loops from that line on, and what in loops.

        A loop around `keep()` does not count as a loop here.
        """
        outer = {each.node for each in self.around_keep}
        outside = [*ast.iter_child_nodes(self.function)] if self.function else []
        inside: list[ast.AST] = []
        for node in outside:
            if isinstance(node, ast.For | ast.While) and node not in outer:
                inside += ast.walk(node)
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                outside += ast.iter_child_nodes(node)
        later = (each for each in outside if getattr(each, "lineno", 0) >= first_line)
        return _stored(later, attributes=True), _stored(inside, attributes=True)

    @functools.cached_property
    def reads_gradients_below(self) -> bool:
        """Whether the rest of this turn reads some `.grad`."""
        nodes = ast.walk(self.loops[-1].node) if self.loops else ()
        read = (each for each in nodes if isinstance(each, ast.Attribute) and each.attr == "grad")
        return any(each.lineno > self.line and isinstance(each.ctx, ast.Load) for each in read)


def _stored(nodes: Iterable[ast.AST], attributes: bool) -> frozenset[str]:
    """Returns the names that these nodes assign, and optionally attributes and literal keys."""
    names = set()
    for node in (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif attributes and isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif attributes and isinstance(node, ast.Subscript):
            names.add(getattr(node.slice, "value", ""))
    return frozenset(names)


def _is_resume(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "resume"


def _loop(node: ast.For | ast.While) -> Loop:
    named = ast.walk(node.target if isinstance(node, ast.For) else node.test)
    variables = tuple(each.id for each in named if isinstance(each, ast.Name))
    is_resumed = isinstance(node, ast.For) and any(map(_is_resume, ast.walk(node.iter)))
    return Loop(node, variables, is_resumed)


def _text(node: ast.AST) -> str:
    """Returns the statement's first line, without what users edit between two jobs of one training.

    That is the iterable of a `for`, and the options of `keep()`.
    """
    if isinstance(node, ast.For):
        return f"for {ast.unparse(node.target)} in"
    if not hasattr(node, "body"):
        node = copy.deepcopy(node)
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            if ast.unparse(call.func).endswith("keep"):
                call.keywords = [each for each in call.keywords if each.arg not in _OPTIONS]
    return ast.unparse(node).partition("\n")[0]


def _earlier_twins(around: list[ast.AST], text: str) -> int:
    """Returns how many equal statements may have run before this one in its function."""
    own: Any = around[-1]
    branches = (each for each in around if isinstance(each, ast.If))
    not_taken = (n for b in branches if own.lineno > b.body[-1].end_lineno for n in b.body)
    excluded = {node for statement in not_taken for node in ast.walk(statement)}
    alike: Any = (each for each in ast.walk(around[0]) if type(each) is type(own))
    return sum(e.lineno < own.lineno and e not in excluded and _text(e) == text for e in alike)


class CallFrame(NamedTuple):
    """One running call of a function or module of the script."""

    frame: FrameType
    site: Site
    name: str  # under which its variables are kept


class Owner(NamedTuple):
    """An object whose attributes an adapter keeps, in place of the script's variables."""

    names: dict[str, Any]  # its `__dict__`
    hidden: frozenset[str] = frozenset()  # the attributes to leave alone


class Script:
    """The user's code that has led to `keep()`. Construct it inside that call, on its thread.

    If an installed package has called `keep()`, that package counts as part of the script.
    """

    def __init__(self) -> None:
        outside = frames.outwards(internals.frame())
        files = (each.f_code.co_filename for each in outside)
        caller = next(file for file in files if not file.startswith(frames.PRIVATE))
        is_installed = frames.owner_of(caller) == frames.FRAMEWORK
        self._package = frames.package_of(caller) if is_installed else None
        self.is_in_adapter = frames.owner_of(caller) == frames.OURS
        self.owners: dict[str, Owner] = {}
        # Set if the same statements may lead to another training in another process of this rank.
        self.process = ""
        self._thread = internals.thread_id()
        self._is_own: dict[str, bool] = {}
        self._sites: dict[tuple[int, int], Site] = {}
        self._around_keep: set[tuple[str, int]] = set()
        self.classes: set[type] = set()  # whose methods have led to `keep()`
        for frame in self.frames():
            with variables_of(frame) as names:
                self.classes.update([type(names["self"])] if "self" in names else [])
            file = frame.f_code.co_filename
            self._around_keep |= {(file, each.node.lineno) for each in self.site(frame).loops}
        self._sites.clear()
        self._at_keep = self.sites()
        self._names_at_keep = {each.code.co_name for each in self._at_keep}

    def assigned_by_set_up(self) -> frozenset[str]:
        """Returns the names that only the code between `keep()` and the loop assigns.

        An example is `first = state.step`. Such a variable is not kept, since the loop does not
        change it.
        """
        codes = [each.code for each in self._at_keep]
        entered = (each for each in self.sites() if each.loops and each.code not in codes)
        stores = [*(e.stores(e.line) for e in self._at_keep), *(e.stores(0) for e in entered)]
        outside, inside = (frozenset[str]().union(*(each[n] for each in stores)) for n in (0, 1))
        return outside - inside

    def owns(self, file: str) -> bool:
        """Whether the file is part of the script."""
        if (is_own := self._is_own.get(file)) is None:
            owner = frames.owner_of(file)
            is_in_package = owner == frames.FRAMEWORK and frames.package_of(file) == self._package
            is_own = self._is_own[file] = owner == frames.USER or bool(
                self._package and is_in_package
            )
        return is_own

    def defines(self, kind: type) -> bool:
        """Whether the class is one of the script's own."""
        module = kind.__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        return module == "__main__" or bool(file and self.owns(file))

    def is_on_its_thread(self) -> bool:
        return internals.thread_id() == self._thread

    def frames(self) -> list[FrameType]:
        """Returns the script's frames on the thread that called `keep()`, innermost first.

        Any thread may ask, since a hook of a GPU's backward runs on another.
        """
        is_here = self.is_on_its_thread()
        frame = internals.frame() if is_here else internals.frames_by_thread().get(self._thread)
        found = []
        while frame and (file := frame.f_code.co_filename) != frames.STARTS_PROGRAM:
            if self.owns(file):
                found.append(frame)
            frame = frame.f_back
        return found

    def site(self, frame: FrameType) -> Site:
        key = id(frame.f_code), frame.f_lasti  # the site holds the code, so the id stays its own
        if key not in self._sites:
            self._sites[key] = self._read_site(frame.f_code, frame.f_lasti, frame.f_lineno)
        return self._sites[key]

    def _read_site(self, code: CodeType, offset: int, line: int) -> Site:
        around = source_code.statements_around(Frame(code.co_filename, line, code.co_name))
        statement = around[-1] if len(around) > 1 else None
        text = _text(statement) if statement else ""
        twins = _earlier_twins(around, text) if statement else 0
        name = f"{code.co_name}: {text}" + (f" ({twins + 1})" if twins else "")
        found = [_loop(each) for each in around if isinstance(each, ast.For | ast.While)]
        outer = sum((code.co_filename, each.node.lineno) in self._around_keep for each in found)
        function, loops = around[0] if around else None, ((*found[:outer],), (*found[outer:],))
        return Site(code, offset, line, function, statement, text, name, *loops)

    def sites(self) -> list[Site]:
        """Returns the statement that each of the script's frames is running, innermost first."""
        return [self.site(frame) for frame in self.frames()]

    def calls(self) -> list[CallFrame]:
        """Returns the script's running calls, outermost first, each with a name for its variables.

        A function that has led to `keep()`, such as a timer or a decorator's wrapper, may be called
        again around the loop. The variables of the two calls have nothing to do with each other, so
        the second call gets another name.
        """
        found, at_keep, is_same_call = [], reversed(self._at_keep), True
        for frame in reversed(self.frames()):
            site, code = self.site(frame), frame.f_code
            is_another = not (is_same_call or code.co_flags & _SUSPENDS)
            is_again = is_another and code.co_name in self._names_at_keep
            found.append(
                CallFrame(frame, site, f"{code.co_name} again" if is_again else code.co_name)
            )
            is_same_call = is_same_call and site is next(at_keep, None)
        return found

    def training(self) -> "TrainingIdentity":
        """Returns what identifies the present call. Call it from inside `keep()`."""
        calls, values, arguments = [], [self.process] if self.process else [], []
        for frame in reversed(self.frames()):
            site, code = self.site(frame), frame.f_code
            calls.append(site.name)
            with variables_of(frame) as names:
                for loop in site.around_keep:
                    found = {name: names[name] for name in loop.variables if name in names}
                    if not any(map(is_ours, found.values())):  # a retry is the same training
                        values += [f"{name}={describe(value)}" for name, value in found.items()]
                given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                arguments += [describe(names.get(name)) for name in given]
        return TrainingIdentity(calls, values, arguments)

    def has_statements(self, names: list[str]) -> bool:
        """Whether the functions that are running now still have those statements."""
        texts = set()
        for frame in self.frames():
            code = frame.f_code
            for scope in source_code.statements_around(Frame(code.co_filename, frame.f_lineno, ""))[
                :1
            ]:
                inside = (each for each in ast.walk(scope) if isinstance(each, ast.stmt))
                texts |= {f"{code.co_name}: {_text(each)}" for each in inside}
        functions = {frame.f_code.co_name for frame in self.frames()}
        visible = (name for name in names if name.partition(": ")[0] in functions)
        return all(name in texts or name.rpartition(" (")[0] in texts for name in visible)

    def is_in_loop_around(self, texts: list[str]) -> bool:
        """Whether a loop is running that holds one of these statements."""
        running = (loop for site in self.sites() for loop in site.loops[:1])
        return any(text in _unparsed(loop.node) for loop in running for text in texts if text)


_unparsed = functools.lru_cache(maxsize=16)(ast.unparse)


class TrainingIdentity(NamedTuple):
    """What tells one call of `keep()` from the script's others, in this run and in the next."""

    calls: list[str]  # the statements that lead to it, outermost first
    values: list[str]  # of the loops around those
    arguments: list[str]  # of the functions; they count only where the rest is not enough


def is_ours(value: object) -> bool:
    """Whether the value is an instance of one of adjourn's classes."""
    return str(type(value).__module__).partition(".")[0] == "adjourn"


def describe(value: Any, depth: int = 0) -> str:
    """Returns a text that is equal for equal values in any process, and so holds no address."""
    if value is None or isinstance(value, int | float | str | bytes | os.PathLike):
        return repr(value)
    if isinstance(value, type) or inspect.isfunction(value):
        return str(value.__qualname__)
    # An array or a tensor, such as a fold's indices.
    if hasattr(type(value), "reshape") and hasattr(type(value), "tolist"):
        return f"{zlib.crc32(repr(value.reshape(-1)[:4096].tolist()).encode()):08x}"
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple) and depth < _DESCRIBED_DEPTH:
        return f"({', '.join(describe(each, depth + 1) for each in value[:_DESCRIBED_ITEMS])})"
    return type(value).__name__


def numbering_around_resume(site: Site) -> str | None:
    """Returns "enumerate" or "zip" if the statement applies one to `resume()`, or else None."""
    heads = [each.node.iter for each in site.loops if isinstance(each.node, ast.For)]
    nodes: list[ast.AST] = [each for each in heads if site.line <= (each.end_lineno or 0)]
    nodes += [site.statement] if site.statement and not hasattr(site.statement, "body") else []
    for call in (each for node in nodes for each in ast.walk(node)):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("enumerate", "zip"):
            if any(_is_resume(each) for argument in call.args for each in ast.walk(argument)):
                return ast.unparse(call.func)
    return None


@contextlib.contextmanager
def variables_of(frame: FrameType, to_change: bool = False) -> Iterator[Any]:
    """Yields the frame's variables as a mapping. With `to_change`, changes are written back.

    Before Python 3.13, a function's variables come as a copy that stays on the frame. Left there,
    it would keep alive every tensor that the script deletes, so we empty it afterwards.
    """
    names = frame.f_locals
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        yield names
        return
    try:
        yield names
        if to_change:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    finally:
        # The script or a debugger may be using that very dict.
        if not (frame.f_trace or "locals" in frame.f_code.co_names):
            names.clear()
