"""A `never_says` proves nothing if its text cannot appear. So some test must see each one appear."""

import ast

import tomli
from harness import TESTS


def literals(methods):
    for path in TESTS.rglob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in methods:
                constants = (arg for arg in node.args if isinstance(arg, ast.Constant))
                yield from (each.value for each in constants if isinstance(each.value, str))


def test_each_text_that_must_not_appear_does_appear_in_some_test():
    cases = tomli.loads((TESTS / "cases" / "expected.toml").read_text()).values()
    absent = {*literals(["never_says"]), *(text for c in cases for text in c.get("never", []))}
    present = {
        *literals(["says", "wait_for"]),
        *(text for c in cases for text in c.get("says", [])),
    }
    assert {text for text in absent if not any(text in each for each in present)} == set()
