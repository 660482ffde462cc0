"""Whether the code that runs a `for` loop will come back for the next item.

Python does not tell a context manager that its block was left by `break` or `return`, and an
iterator that is dropped cannot raise in its caller. But the jumps that follow a frame's current
instruction show where it can go.
"""

import dis
import functools
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from adjourn._os import frames
from adjourn._os.frames import Position

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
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


@functools.lru_cache(maxsize=64)
def _paths(code: CodeType, head_offset: int, offset: int) -> Paths | None:
    instructions = list(dis.get_instructions(code))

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
        instruction = instructions[index]
        name = instruction.opname
        if index == new_loop or name in ("RETURN_VALUE", "RETURN_CONST"):
            may_leave = True
        elif index != head and name not in _RAISES:
            # In Python 3.10, `SETUP_FINALLY` and its kin name a handler as their target.
            if instruction.opcode in _JUMPS and not name.startswith("SETUP_"):
                to_visit.append(index_at(instruction.argval))
            if name not in _ALWAYS_JUMP:
                to_visit.append(index + 1)
    return Paths(head in seen, may_leave)
