"""Answers questions about the user's code from its source and its bytecode, without running any.

It is used in ranks and standbys, on any thread, and has four parts:

- `texts` and `stamps` remember the user's files as they were run, since they may be edited later.
- From the syntax tree, `may_catch` and its neighbours tell what stands around a frame's line.
- `loop_paths` tells `attempts()` whether the program can leave its loop. Python does not tell a
  context manager that its block was left by `break` or `return`, and an iterator that is dropped
  cannot raise in its caller. But the jumps after a frame's instruction show where it can go.
- `live_names` tells `keep()` which variables the program may still read, from the same jumps.
"""

import ast
import bisect
import builtins
import contextlib
import dis
import functools
import importlib.util
import inspect
import linecache
import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from adjourn._os import frames
from adjourn._os.frames import Frame, Instruction, Stack

_stat = os.stat  # a standby wraps `os.stat`, and checks thousands of stamps during a restart


@dataclass(frozen=True)
class Stamp:
    """A file's change time and size at one moment, to tell later whether it has changed."""

    path: str
    change_time: int
    size: int
    checksum: int | None = None  # with one, a file that was only touched has not changed

    @classmethod
    def of(cls, path: str, checksum: int | None = None) -> "Stamp":
        found = os.stat(path)
        return cls(path, found.st_ctime_ns, found.st_size, checksum)

    def has_changed(self) -> bool:
        try:
            found = _stat(self.path)
            if (found.st_ctime_ns, found.st_size) == (self.change_time, self.size):
                return False
            if self.checksum is None or not stat.S_ISREG(found.st_mode):
                return True
            with open(self.path, "rb") as file:
                return zlib.crc32(file.read()) != self.checksum
        except OSError:
            return True


texts: dict[str, bytes] = {}  # the user's files that this process has run, by path
stamps: dict[str, Stamp] = {}


def read_and_remember(path: str) -> bytes:
    """Returns the text of a file that is about to run, and records it in `texts` and `stamps`."""
    before = Stamp.of(path)
    with open(path, "rb") as file:
        texts[path] = text = file.read()
    stamps[path] = Stamp(path, before.change_time, before.size, zlib.crc32(text))
    return text


def quote_what_ran() -> None:
    """Makes tracebacks quote an edited file as it was read, and not as it is now."""
    for path, stamp in stamps.copy().items():
        if stamp.has_changed():
            with contextlib.suppress(SyntaxError, UnicodeError):  # then it never ran
                text = importlib.util.decode_source(texts[path])
                lines = [f"{line}\n" for line in text.split("\n")]
                # An entry without a modification time is never compared with the disk.
                linecache.cache[path] = stamp.size, None, lines, path


UNKNOWN = object()
_PARSE_TRIES = 5


def _tree(file: str) -> ast.Module | None:
    if file == "<string>":  # Python 3.13.0 gives the text of `python -c` for any such code
        return None
    text = texts.get(file) or "".join(linecache.getlines(file))
    for _ in range(_PARSE_TRIES):
        # Before Python 3.11.8 and 3.12.2, a parse fails with SystemError if another one runs in its
        # middle. A garbage collection can let in another thread or a signal handler there.
        with contextlib.suppress(SystemError):
            try:
                return ast.parse(text)
            except (SyntaxError, ValueError, RecursionError):  # it has been edited
                break
    return None


@functools.lru_cache(maxsize=32)
def _nodes_at(file: str, line: int) -> list[Any] | None:
    """Returns the syntax nodes that span the line, outermost first, or None without source."""
    tree = _tree(file)
    return (tree and [node for node in ast.walk(tree) if _spans([node], line)]) or None


@functools.lru_cache(maxsize=32)
def statements_around(frame: Frame) -> list[ast.AST]:
    """Returns the frame's function or module, and then each statement in it that spans its line."""
    if (tree := _tree(frame.file)) is None:
        return []
    found: list[ast.AST] = [tree]
    for node in (each for each in ast.walk(tree) if _spans([each], frame.line)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            found = [node]
        elif isinstance(node, (ast.stmt, ast.ExceptHandler)):
            found.append(node)
    return found


def _spans(nodes: list[Any], line: int) -> bool:
    return hasattr(nodes[0], "lineno") and nodes[0].lineno <= line <= nodes[-1].end_lineno


def _has_jump(body: list[ast.stmt]) -> bool:
    nodes = (node for statement in body for node in ast.walk(statement))
    return any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in nodes)


def _may_swallow(handler: ast.ExceptHandler) -> bool:
    """Whether this `except` clause may catch a RuntimeError and not raise again.

    A class that is not built in may be any, so it counts as one that catches.
    """
    if isinstance(handler.body[-1], ast.Raise) and not _has_jump(handler.body):
        return False
    names = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    kinds = [getattr(builtins, getattr(name, "id", ""), RuntimeError) for name in names]
    return any(kind in (RuntimeError, Exception, BaseException) for kind in kinds)


def _may_catch_in(frame: Frame, entered: Stack) -> bool:
    if (nodes := _nodes_at(frame.file, frame.line)) is None:
        return True
    for node in reversed(nodes):
        if not (isinstance(getattr(node, "body", None), list) and _spans([node], frame.line)):
            continue
        is_inside = _spans(node.body, frame.line)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and is_inside:
            break
        is_outer = any(each.file == frame.file and _spans([node], each.line) for each in entered)
        if isinstance(node, (ast.With, ast.AsyncWith)):
            if is_inside and not (is_outer and len(node.items) == 1):
                return True
        elif hasattr(node, "handlers") and not is_outer:
            if (is_inside and any(map(_may_swallow, node.handlers))) or _has_jump(node.finalbody):
                return True
    return False


def may_catch(stack: Stack, entered: Stack = ()) -> bool:
    """Returns False only if a RuntimeError is known to get out of this stack.

    Any `with` may swallow it. With `entered`, the stack at the start of a block, it need only get
    out of that block.
    """
    return any(
        _may_catch_in(frame, entered)
        for frame in stack
        if frame.owner not in (frames.TORCH, frames.OURS) and not frame.file.startswith("<frozen")
    )


def statement_heads(frame: Frame) -> Iterator[str]:
    """Yields the conditions, context managers and decorators around the frame's line, as text."""
    for node in _nodes_at(frame.file, frame.line) or ():
        match node:
            case ast.If(test):
                yield ast.unparse(test)
            case ast.With(parts) | ast.FunctionDef(decorator_list=parts):
                yield from map(ast.unparse, parts)


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Returns the value of a simple expression, or UNKNOWN. For a call, it returns the function.

    It runs none of the program's code, not even a property.
    """
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.Name(name):
            return names.get(name, UNKNOWN)
        case ast.Call(function):
            return _value(function, names)
        case ast.Attribute(owner, name) if not isinstance(owner, ast.Call):
            return inspect.getattr_static(_value(owner, names), name, UNKNOWN)
        case ast.Subscript(owner, index) if not isinstance(index, ast.Call):
            items, key = _value(owner, names), _value(index, names)
            if type(items) is dict and type(key) in (int, str):
                return items.get(key, UNKNOWN)
            if type(items) in (list, tuple) and type(key) is int:
                return items[key] if -len(items) <= key < len(items) else UNKNOWN
    return UNKNOWN


def waited_on(frame: FrameType) -> Iterator[Any]:
    """Yields the `x` of each `x.wait()` on the frame's line, or `f` for `f().wait()`, or UNKNOWN.

    Before Python 3.13 the frame keeps a copy of its variables after this, so it is for rare use.
    """
    names = {**frame.f_globals, **frame.f_locals}
    for node in _nodes_at(frame.f_code.co_filename, frame.f_lineno or 0) or ():
        match node:
            case ast.Call(ast.Attribute(owner, "wait"), [], []):
                yield _value(owner, names)


_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_RETURNS = "RETURN_VALUE", "RETURN_CONST"
_OUTER_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"
_ON_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST(?!_AND_CLEAR)|NAME|GLOBAL|DEREF)")
_RAISES = "RAISE_VARARGS", "RERAISE"
_ALWAYS_JUMP = "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"


class LoopPaths(NamedTuple):
    """Whether the code may reach its loop's next iteration, or leave it, if nothing raises."""

    may_continue: bool
    may_leave: bool


def loop_paths(loop: Sequence[Instruction], frame: FrameType | None) -> LoopPaths | None:
    """Returns where the stack of `frame` can go, with respect to the `for` loop of an iterator.

    `loop` is the stack, innermost first, at the time of the last `next()`. The result is None
    unless a `for` statement on the stack of `frame` made that call. A generator that lies in
    between, such as tqdm's, is suspended by now and so is passed over.
    """
    offsets: dict[CodeType, int] = {}
    for code, offset in frames.positions(frame):
        offsets.setdefault(code, offset)
    head = next((position for position in loop if position.code in offsets), None)
    return head and _paths_in_code(head.code, head.offset, offsets[head.code])


def _flow(code: CodeType) -> tuple[list[dis.Instruction], list[list[int]]]:
    """Returns the instructions, and for each the indices of those that may follow it.

    Paths that only an exception takes are left out.
    """
    instructions = list(dis.get_instructions(code))
    indices = {each.offset: index for index, each in enumerate(instructions)}
    following: list[list[int]] = [[] for _ in instructions]
    for index, each in enumerate(instructions):
        # In Python 3.10, `SETUP_FINALLY` and its kin name a handler as their target.
        if each.opcode in _JUMPS and not each.opname.startswith("SETUP_"):
            following[index].append(indices[each.argval])
        if each.opname not in (*_ALWAYS_JUMP, *_RAISES, *_RETURNS) and each is not instructions[-1]:
            following[index].append(index + 1)
    return instructions, following


@functools.lru_cache(maxsize=64)
def _paths_in_code(code: CodeType, head_offset: int, offset: int) -> LoopPaths | None:
    instructions, following = _flow(code)

    def index_at(offset: int) -> int:
        return sum(each.offset <= offset for each in instructions) - 1

    head = index_at(head_offset)
    while instructions[head].opname == "EXTENDED_ARG":  # Python 3.10 points at the prefix
        head += 1
    if instructions[head].opname != "FOR_ITER":
        return None
    # An outer loop comes here too, but through this instruction, which makes a new iterator.
    new_loop = max(i for i in range(head) if instructions[i].opname != "EXTENDED_ARG")
    seen: set[int] = set()
    to_visit, may_leave = [index_at(offset)], False
    while to_visit:
        if (index := to_visit.pop()) in seen:
            continue
        seen.add(index)
        if index == new_loop or instructions[index].opname in _RETURNS:
            may_leave = True
        elif index != head:
            to_visit += following[index]
    return LoopPaths(head in seen, may_leave)


def live_names(code: CodeType, offset: int) -> frozenset[str]:
    """Returns the variables that the code may read after this instruction, before it assigns them.

    To name a nested function counts as reading what that function reads.
    """
    offsets, following, live = _liveness(code)
    after = following[bisect.bisect(offsets, offset) - 1]
    return frozenset().union(_read_by_methods(code), *(live[index] for index in after))


def _read_inside(code: CodeType) -> set[str]:
    """Returns the names that a nested function takes from around it."""
    loads = (each for each in dis.get_instructions(code) if each.opname in _OUTER_LOADS)
    nested = (_read_inside(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in loads}.union(*nested)


def _read_by_methods(code: CodeType) -> set[str]:
    """Returns the names that the classes defined in this code take from around them.

    A method can be called under any name, so these always count as read.
    """
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    classes = (each for each in nested if not each.co_flags & inspect.CO_OPTIMIZED)
    return set[str]().union(*map(_read_inside, classes))


@functools.lru_cache(maxsize=16)
def _liveness(code: CodeType) -> tuple[list[int], list[list[int]], list[frozenset[str]]]:
    """Returns each instruction's offset, its successors, and the variables live before it."""
    instructions, following = _flow(code)
    nested = {c.co_name: _read_inside(c) for c in code.co_consts if isinstance(c, CodeType)}

    def with_nested(names: set[str]) -> frozenset[str]:
        more = names.union(*(nested.get(name, ()) for name in names))
        return frozenset(names) if more == names else with_nested(more)

    effects = []  # what each instruction reads and assigns
    for each in instructions:
        reads, assigns = set[str](), set[str]()
        if isinstance(each.argval, CodeType) and each.argval.co_name.startswith("<"):
            reads = _read_inside(each.argval)  # a lambda or a comprehension
        elif verbs := _ON_VARIABLE.findall(each.opname):
            # Since Python 3.13 one instruction may do two such things.
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            for verb, name in zip(verbs, names, strict=True):
                (assigns if verb == "STORE" else reads).update({name} - assigns)
        effects.append((with_nested(reads), assigns))
    live: list[frozenset[str]] = [frozenset()] * len(instructions)
    before = None
    while live != before:
        before = live.copy()
        for index, (read, assigned) in reversed(list(enumerate(effects))):
            later = frozenset[str]().union(*(live[each] for each in following[index]))
            live[index] = later - assigned | read
    return [each.offset for each in instructions], following, live
