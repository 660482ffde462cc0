"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test function on n ranks.

Fixtures are set up in pytest's own process, and their values are sent to the ranks.
"""

import ast
import functools
import inspect
import marshal
import os
import pickle
import sys
import types
from typing import Any

import pytest

from adjourn._launch.spawn import api as spawn
from adjourn._os import debug
from adjourn._torch import compiler


class _Outcome(Exception):
    """`pytest.skip` and its kin, whose own exceptions cannot be pickled."""

    def __str__(self) -> str:
        return str(self.args[1])


def pytest_configure(config: Any) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, **options): run the test on n ranks, inside adjourn.process_group(**options)",
    )


@functools.cache
def _rewritten(path: str) -> bytes:
    from _pytest.assertion.rewrite import rewrite_asserts

    with open(path, "rb") as file:
        tree = ast.parse(source := file.read(), path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def pytest_pyfunc_call(pyfuncitem: Any) -> bool | None:
    __tracebackhide__ = True
    item, marker = pyfuncitem, pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    options = dict(marker.kwargs)
    count = marker.args[0] if marker.args else options.pop("n", None)
    if inspect.iscoroutinefunction(item.obj):
        pytest.fail(
            "@pytest.mark.ranks cannot run an async test. Call asyncio.run in a plain one.", False
        )
    values = {
        name: spawn.pickled(item.funcargs[name], f"the fixture or parameter {name!r}")
        for name in item._fixtureinfo.argnames
    }
    state = spawn.pickled(vars(item.instance) if item.instance else None, "the test's instance")
    path, module = str(item.path), item.module
    names = [*(item.cls.__qualname__.split(".") if item.cls else ()), item.originalname]
    test = _rewritten(path), path, module.__name__, module.__package__, names, state, values
    verbosity = item.config.getoption("verbose", 0)
    modules = [__name__, *compiler.worth_preloading(path)]
    try:
        spawn.call(spawn.pickled((_run, (verbosity, *test), options), "the test"), count, modules)
    except _Outcome as outcome:
        kind, message = outcome.args
        text = str(outcome.__cause__)
    else:
        return True
    if kind == "fail":
        pytest.fail(text, pytrace=False)
    return getattr(pytest, kind)(message)


def _explain_comparison(verbosity: int, operator: str, left: object, right: object) -> str | None:
    """Pytest's own diff. It needs a Config, which is slow to make, so we do that only now."""
    from _pytest.config import _prepareconfig

    try:
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        os.environ.pop("PYTEST_ADDOPTS", None)
        flags = [
            "-s",
            "--noconftest",
            "-c",
            os.devnull,
            "-p",
            "no:cacheprovider",
            "-p",
            "no:faulthandler",
        ]
        config = _prepareconfig([*flags, f"--verbosity={verbosity}"])
        config._do_configure()
        hook = config.hook.pytest_assertrepr_compare
        for lines in hook(config=config, op=operator, left=left, right=right):
            return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")
    except Exception:  # these are pytest's private names; without them there is just no diff
        debug.log("cannot explain a comparison", exc_info=True)
    return None


def _run(
    rank: int,
    verbosity: int,
    code: bytes,
    path: str,
    name: str,
    package: str,
    names: list[str],
    state: bytes,
    values: dict[str, bytes],
) -> None:
    from _pytest.assertion import util

    util._reprcompare = functools.partial(_explain_comparison, verbosity)
    target: Any = types.ModuleType(name)
    target.__file__, target.__package__ = path, package
    sys.modules[name] = target
    exec(marshal.loads(code), vars(target))
    for part in names[:-1]:
        target = getattr(target, part)
    if len(names) > 1:
        target = target()
        vars(target).update(pickle.loads(state) or {})
    try:
        getattr(target, names[-1])(**{key: pickle.loads(value) for key, value in values.items()})
    except pytest.skip.Exception as skipped:
        raise _Outcome("skip", skipped.msg) from None
    except pytest.xfail.Exception as expected:
        raise _Outcome("xfail", expected.msg) from None
    except pytest.fail.Exception as failed:
        raise _Outcome("fail", failed.msg).with_traceback(failed.__traceback__) from None
