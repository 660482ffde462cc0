"""ADJ007 of `adjourn check`: a loop under `state.resume()` that a restart could not go on in.

There are two such mistakes: `resume()` inside `enumerate()` or `zip()`, and `resume()` inside an
outer loop that is not resumed itself. `resume()` raises for both at run time, but for one of them
only when the second epoch begins.
"""

import ast
from collections.abc import Iterator

from adjourn._check.analysis.scopes import Scope, last_name


def check(module: Scope) -> Iterator[tuple[ast.expr, str]]:
    """Yields each wrong call of `resume()` in a module, and what is wrong with it."""
    if ".resume" not in module.source.text or "keep" not in module.source.text:
        return
    assignments = (each for each in ast.walk(module.node) if isinstance(each, ast.Assign))
    states = {
        last_name(t) for each in assignments if _calls(each.value, "keep") for t in each.targets
    }

    def resumes_in(node: ast.AST) -> list[ast.Call]:
        calls = (each for each in _calls(node, "resume") if isinstance(each.func, ast.Attribute))
        return [each for each in calls if last_name(each.func.value) in states]  # type: ignore[attr-defined]

    found: dict[ast.expr, str] = {}
    for node in ast.walk(module.node):
        if isinstance(node, ast.Call) and last_name(node) in ("enumerate", "zip"):
            text = f"resume() is inside {last_name(node)}(), which begins anew after a restart."
            found |= dict.fromkeys(resumes_in(node), text)
        elif isinstance(node, ast.For | ast.While) and not _calls(node, "keep"):
            if not (isinstance(node, ast.For) and resumes_in(node.iter)):
                inner = (each for each in ast.walk(node) if isinstance(each, ast.For))
                for loop in (each for each in inner if _calls(each, "commit")):
                    text = "resume() is inside a loop that begins anew after a restart."
                    found |= dict.fromkeys(resumes_in(loop.iter), text)
    yield from found.items()


def _calls(node: ast.AST, name: str) -> list[ast.Call]:
    """Returns the calls of a function or method named `name`, anywhere inside a node."""
    return [
        each for each in ast.walk(node) if isinstance(each, ast.Call) and last_name(each) == name
    ]
