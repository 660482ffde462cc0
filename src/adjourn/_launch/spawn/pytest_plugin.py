"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test function on n ranks.

The hooks run in pytest's own process, which sets up the fixtures and sends their values to the
ranks through `spawn`. `_run`, `_explain_comparison` and `_filter_warnings` run in each rank.
"""

import ast
import functools
import inspect
import marshal
import os
import pickle
import sys
import types
import unittest
import warnings
from typing import Any

import pytest

from adjourn._launch.spawn import api as spawn
from adjourn._os import debug
from adjourn._torch import preload

_EXPECTS_FAILURE = "__unittest_expecting_failure__"


class _Outcome(Exception):
    """Carries a skip, an xfail or a `pytest.fail` back from a rank, as `(kind, message)`.

    Pytest's own exceptions for these cannot be pickled.
    """

    def __str__(self) -> str:
        return str(self.args[1])


def pytest_configure(config: Any) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, **options): run the test on n ranks, inside adjourn.process_group(**options)",
    )


@functools.cache
def _rewritten(path: str) -> bytes:
    """Returns the marshalled code of a test file, with its asserts rewritten as pytest does it."""
    from _pytest.assertion.rewrite import rewrite_asserts

    with open(path, "rb") as file:
        tree = ast.parse(source := file.read(), path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def _is_unittest(item: Any) -> bool:
    return issubclass(getattr(item, "cls", None) or object, unittest.TestCase)


def pytest_itemcollected(item: Any) -> None:
    """Redirects a marked `unittest.TestCase` test to `pytest_pyfunc_call`.

    Pytest hands such a test to unittest, and would never call that hook for it.
    """
    if _is_unittest(item) and item.get_closest_marker("ranks"):
        item.runtest = functools.partial(pytest_pyfunc_call, item)
        if any(getattr(each, _EXPECTS_FAILURE, False) for each in (item.obj, item.cls)):
            item.add_marker(pytest.mark.xfail(strict=True))


def _instance_state(item: Any) -> dict[str, Any]:
    """Returns the attributes that fixtures have added to the instance of the test's class."""
    own = vars(item.cls(item.name)) if _is_unittest(item) else {}
    state = vars(item.instance) if item.instance else {}
    return {name: value for name, value in state.items() if name not in own}


def pytest_pyfunc_call(pyfuncitem: Any) -> bool | None:
    """Runs a marked test on its ranks. Returns None for any other test, so that pytest runs it."""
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
        for name in (() if _is_unittest(item) else item._fixtureinfo.argnames)
    }
    state = spawn.pickled(_instance_state(item), "the test's instance")
    filters = [spawn.pickled(each, "a warning filter") for each in warnings.filters]
    path, module = str(item.path), item.module
    names = [*(item.cls.__qualname__.split(".") if item.cls else ()), item.originalname]
    test = _rewritten(path), path, module.__name__, module.__package__, names, state, values
    verbosity = item.config.getoption("verbose", 0)
    modules = [__name__, *preload.worth_preloading(path)]
    try:
        work = spawn.pickled((_run, (verbosity, filters, *test), options), "the test")
        spawn.call(work, count, modules)
    except _Outcome as outcome:
        kind, message = outcome.args
        text = str(outcome.__cause__)
    else:
        return True
    if kind == "fail":
        pytest.fail(text, pytrace=False)
    return getattr(pytest, kind)(message)


def _explain_comparison(verbosity: int, operator: str, left: object, right: object) -> str | None:
    """Returns pytest's own diff for a failed comparison in a rank, or None.

    That needs a pytest `Config`, which is slow to make, so it is made only when an assert fails.
    """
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


def _filter_warnings(filters: list[bytes]) -> None:
    """Installs the warning filters of pytest's process, with its `-W`, configuration and marks."""
    warnings.resetwarnings()
    for each in filters:
        try:
            warnings.filters.append(pickle.loads(each))  # type: ignore[attr-defined]
        except (ImportError, AttributeError):  # then nothing here can raise that category
            debug.log("cannot load a warning filter", exc_info=True)


def _run(
    rank: int,
    verbosity: int,
    filters: list[bytes],
    code: bytes,
    path: str,
    name: str,
    package: str,
    names: list[str],
    state: bytes,
    values: dict[str, bytes],
) -> None:
    """Runs one test in a rank: executes its module from `code`, and calls the test.

    `names` is the path from the module through any classes to the function. `state` holds the
    instance's attributes and `values` the test's arguments, both pickled.
    """
    from _pytest.assertion import util

    util._reprcompare = functools.partial(_explain_comparison, verbosity)
    target: Any = types.ModuleType(name)
    target.__file__, target.__package__ = path, package
    sys.modules[name] = target
    exec(marshal.loads(code), vars(target))
    for part in names[:-1]:
        target = getattr(target, part)
    if len(names) > 1:
        target = target(names[-1]) if issubclass(target, unittest.TestCase) else target()
        vars(target).update(pickle.loads(state))
    arguments = {key: pickle.loads(value) for key, value in values.items()}
    # `debug` lets the first error through at once, before a tearDown could wait for other ranks.
    is_case = isinstance(target, unittest.TestCase)
    test = unittest.TestSuite([target]).debug if is_case else getattr(target, names[-1])
    try:
        with warnings.catch_warnings():
            _filter_warnings(filters)
            test(**arguments)
    except (pytest.skip.Exception, unittest.SkipTest) as skipped:
        raise _Outcome("skip", str(skipped)) from None
    except pytest.xfail.Exception as expected:
        raise _Outcome("xfail", expected.msg) from None
    except pytest.fail.Exception as failed:
        raise _Outcome("fail", failed.msg).with_traceback(failed.__traceback__) from None
