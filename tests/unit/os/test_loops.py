"""Whether a loop goes on after a `with` block, read from the bytecode of this Python."""

import inspect
import textwrap

import pytest

from adjourn._os import frames, source_code

CONTINUES, LEAVES, EITHER = (True, False), (False, True), (True, True)


class Block:
    """Is the loop, its one item, and the context manager."""

    def __init__(self):
        self.loop, self.paths = None, "never left"

    def __iter__(self):
        return self

    def __next__(self):
        if self.loop:
            raise StopIteration
        self.loop = frames.positions(inspect.currentframe().f_back)
        return self

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self.paths = source_code.loop_paths(self.loop, inspect.currentframe().f_back)
        return True


def run(source, **names):
    block = Block()
    names |= {"loop": block, "yes": True, "no": False}
    exec("def main():\n" + textwrap.indent(source, "    ") + "\nmain()", names)
    return block.paths


@pytest.mark.parametrize(
    ("inside", "after", "expected"),
    [
        ("pass", "", CONTINUES),
        ("continue", "", CONTINUES),
        ("1 / 0", "", CONTINUES),
        ("break", "", LEAVES),
        ("return 1", "", LEAVES),
        ("return str(1)", "", LEAVES),
        ("if yes: break", "", LEAVES),
        ("if no: break", "", CONTINUES),
        ("1 / 0; break", "", CONTINUES),
        ("for _ in range(2): break", "", CONTINUES),
        ("pass", "for _ in range(2):\n        if yes: break", CONTINUES),
        ("pass", "try: str(1)\n    finally: str(2)", CONTINUES),
        ("pass", "if no: raise ValueError", CONTINUES),
        ("pass", "; ".join(["str(1)"] * 200), CONTINUES),
        ("pass", "break", LEAVES),
        ("1 / 0", "break", LEAVES),
        ("pass", "if no: break", EITHER),
        ("1 / 0", "if no: return", EITHER),
    ],
)
@pytest.mark.parametrize("iterable", ["loop", "map(lambda x: x, loop)", "(each for each in loop)"])
@pytest.mark.parametrize("outer", ["if yes:", "for epoch in range(1):"])
def test_where_the_code_can_go(inside, after, expected, iterable, outer):
    source = f"for block in {iterable}:\n    with block:\n        {inside}\n    {after}"
    assert run(f"{outer}\n" + textwrap.indent(source, "    ")) == expected


def test_a_block_in_another_function():
    def enter(block):
        with block:
            return

    assert run("for block in loop: enter(block)", enter=enter) == CONTINUES
    assert run("for block in loop: return enter(block)", enter=enter) == LEAVES


def test_nothing_is_known_without_a_for_statement():
    assert run("with next(loop): pass") is None
