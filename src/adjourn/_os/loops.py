"""Where a frame can go from here: whether it comes back to a `for` loop, and what it will read.

Python does not tell a context manager that its block was left by `break` or `return`, and an
iterator that is dropped cannot raise in its caller. But the jumps that follow a frame's current
instruction show where it can go.
"""

import bisect
import dis
import functools
import inspect
import re
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from adjourn._os import frames
from adjourn._os.frames import Position

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_RETURNS = "RETURN_VALUE", "RETURN_CONST"
_OUTER_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"
_ON_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST(?!_AND_CLEAR)|NAME|GLOBAL|DEREF)")
_RAISES = "RAISE_VARARGS", "RERAISE"
_ALWAYS_JUMP = "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"


class Paths(NamedTuple):
    """Where the code can go from here, if nothing raises."""

    may_continue: bool
    may_leave: bool


def paths(loop: Sequence[Position], frame: FrameType | None) -> Paths | None:
    """`loop` is the stack, innermost first, at the time of the last `next()`.

    Gives None unless a `for` statement on the stack of `frame` made that call. A generator that
    lies in between, such as tqdm's, is suspended by now and so is passed over.
    """
    offsets: dict[CodeType, int] = {}
    for code, offset in frames.positions(frame):
        offsets.setdefault(code, offset)
    head = next((position for position in loop if position.code in offsets), None)
    return head and _paths(head.code, head.offset, offsets[head.code])


def _flow(code: CodeType) -> tuple[list[dis.Instruction], list[list[int]]]:
    """The instructions, and for each the indices of those that may follow it if nothing raises."""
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
def _paths(code: CodeType, head_offset: int, offset: int) -> Paths | None:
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
    return Paths(head in seen, may_leave)


def live_names(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that the code may read after this instruction, before it assigns them.

    To name a nested function counts as reading what that function reads.
    """
    offsets, following, live = _liveness(code)
    after = following[bisect.bisect(offsets, offset) - 1]
    return frozenset().union(_read_by_methods(code), *(live[index] for index in after))


def _read_inside(code: CodeType) -> set[str]:
    """The names that a nested function takes from around it."""
    loads = (each for each in dis.get_instructions(code) if each.opname in _OUTER_LOADS)
    nested = (_read_inside(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in loads}.union(*nested)


def _read_by_methods(code: CodeType) -> set[str]:
    """A method can be called under any name."""
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    classes = (each for each in nested if not each.co_flags & inspect.CO_OPTIMIZED)
    return set[str]().union(*map(_read_inside, classes))


@functools.lru_cache(maxsize=16)
def _liveness(code: CodeType) -> tuple[list[int], list[list[int]], list[frozenset[str]]]:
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
