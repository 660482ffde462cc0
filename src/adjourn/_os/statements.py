"""What the source around a blocked call says: who may catch its error, and what it waits on."""

import ast
import builtins
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from adjourn._os import frames, sources
from adjourn._os.frames import Frame, Stack

UNKNOWN = object()


def _tree(file: str) -> ast.Module | None:
    if file == "<string>":  # Python 3.13.0 gives the text of `python -c` for any such code
        return None
    try:
        return ast.parse(sources.texts.get(file) or "".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited
        return None


@functools.lru_cache(maxsize=32)
def _nodes_at(file: str, line: int) -> list[Any] | None:
    """Those that span the line, outermost first. None if there is no source."""
    tree = _tree(file)
    return (tree and [node for node in ast.walk(tree) if _spans([node], line)]) or None


@functools.lru_cache(maxsize=32)
def around(frame: Frame) -> list[ast.AST]:
    """The frame's function or module, and then each statement in it that spans the frame's line."""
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


def _jumps(body: list[ast.stmt]) -> bool:
    nodes = (node for statement in body for node in ast.walk(statement))
    return any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in nodes)


def _may_swallow(handler: ast.ExceptHandler) -> bool:
    if isinstance(handler.body[-1], ast.Raise) and not _jumps(handler.body):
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
            if (is_inside and any(map(_may_swallow, node.handlers))) or _jumps(node.finalbody):
                return True
    return False


def may_catch(stack: Stack, entered: Stack = ()) -> bool:
    """False if a RuntimeError is known to get out of this stack. Any `with` may swallow it.

    With `entered`, the stack at the start of a block, it need only get out of that block.
    """
    return any(
        _may_catch_in(frame, entered)
        for frame in stack
        if frame.owner not in (frames.TORCH, frames.OURS) and not frame.file.startswith("<frozen")
    )


def heads(frame: Frame) -> Iterator[str]:
    """The conditions, context managers and decorators that stand around the frame's line."""
    for node in _nodes_at(frame.file, frame.line) or ():
        match node:
            case ast.If(test):
                yield ast.unparse(test)
            case ast.With(parts) | ast.FunctionDef(decorator_list=parts):
                yield from map(ast.unparse, parts)


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Runs none of the program's code. For a call, gives the function."""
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
    """The `x` of each `x.wait()` on the frame's line, or `f` for `f().wait()`, or UNKNOWN.

    Before Python 3.13 the frame keeps a copy of its variables after this, so it is for rare use.
    """
    names = {**frame.f_globals, **frame.f_locals}
    for node in _nodes_at(frame.f_code.co_filename, frame.f_lineno or 0) or ():
        match node:
            case ast.Call(ast.Attribute(owner, "wait"), [], []):
                yield _value(owner, names)
