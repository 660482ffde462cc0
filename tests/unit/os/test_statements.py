import ast
import gc
import os
import sys
import textwrap

import pytest

from adjourn._os import frames, source_code


def run(tmp_path, source, **names):
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(source))
    exec(compile(path.read_text(), str(path), "exec"), names)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("call()", False),
        ("try: call()\nfinally: pass", False),
        ("try: call()\nexcept (KeyError, KeyboardInterrupt): pass", False),
        ("try: call()\nexcept Exception: print(); raise", False),
        ("try: 1 / 0\nexcept Exception: call()", False),
        ("try: pass\nexcept Exception: pass\nelse: call()", False),
        ("try:\n  def f():\n    call()\nexcept Exception: pass\nf()", False),
        ("try: call()\nexcept RuntimeError: pass", True),
        ("try: call()\nexcept: pass", True),
        ("try: call()\nexcept (KeyError, dist.DistError): pass", True),
        ("def f():\n  call()\ntry: f()\nexcept Exception: pass", True),
        ("for _ in 'a':\n  try: call()\n  except Exception:\n    if 1: continue\n    raise", True),
        ("def f():\n  try: call()\n  finally: return\nf()", True),
        ("with open(null):\n  call()", True),
        ("exec('call()')", True),
        ("try:\n  with enter():\n    call()\nexcept Exception: pass", False),
        ("with enter():\n  try: call()\n  except Exception: pass", True),
        ("with enter(), open(null):\n  call()", True),
    ],
)
def test_who_may_catch_an_error(tmp_path, source, expected):
    found, entered = [], []

    def own_frames():
        stack = frames.here()
        first = next(n for n, frame in enumerate(stack) if frame.file.endswith("script.py"))
        return [frame for frame in stack[first:] if frame.file != __file__]

    def enter():
        entered.extend(own_frames())
        return open(os.devnull)

    def call():
        found.append(source_code.may_catch(own_frames(), entered))

    run(tmp_path, source, call=call, enter=enter, null=os.devnull)
    assert found == [expected]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("work.wait()", "work"),
        ("holder.work.wait()", "work"),
        ("works[-1].wait()", "work"),
        ("by_name[key].wait()", "work"),
        ("issue(1).wait()", "issue"),
        ("holder.computed.wait()", None),
        ("works[0 + 0].wait()", None),
        ("works.pop().wait()", None),
    ],
)
def test_what_a_line_waits_on(tmp_path, line, expected):
    found = []

    class Work:
        def wait(self):
            found.extend(source_code.waited_on(sys._getframe(1)))

    class Holder:
        work = Work()
        computed = property(lambda self: self.work)

    work = Holder.work
    names = {"work": work, "issue": lambda _: work, "works": [work], "by_name": {"a": work}}
    run(tmp_path, line, holder=Holder(), key="a", **names)
    (thing,) = found
    assert next((name for name in ("work", "issue") if names[name] is thing), None) == expected


def test_a_parse_that_another_interrupts_gives_the_same_answer(tmp_path):
    (path := tmp_path / "script.py").write_text("try: call()\nexcept Exception: pass\n" * 2000)
    interruptions = []

    def parse_once(phase, info):
        if not interruptions and sys._getframe(1).f_code is ast.parse.__code__:
            interruptions.append(ast.parse("other()"))

    gc.callbacks.append(parse_once)
    try:
        around = source_code.statements_around(frames.Frame(str(path), 1, "<module>"))
    finally:
        gc.callbacks.remove(parse_once)
    assert interruptions and [type(node) for node in around] == [ast.Module, ast.Try, ast.Expr]
