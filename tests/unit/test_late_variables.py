"""What a standby may have read of the variables that change at its turn."""

import os

import pytest

from adjourn._control.variables import UNKNOWN
from adjourn._launch.standby.isolation import LateVariables

VALUES = {"LATE_PORT": "2000", "LATE_RANK": "3"}


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setenv("LATE_PORT", "1000")
    monkeypatch.setenv("LATE_RANK", UNKNOWN)

    def take_turn(frame):
        watch.stop()
        watch.set(VALUES)

    watch = LateVariables(VALUES, take_turn)
    yield watch
    watch.stop()


def as_library(source):
    names = {"os": os}
    exec(compile(source, os.path.join(os.path.dirname(pytest.__file__), "x.py"), "exec"), names)
    return names


@pytest.mark.parametrize(
    "read", ["os.getenv('LATE_RANK')", "os.environ['LATE_RANK']", "os.environb[b'LATE_RANK']"]
)
def test_the_first_read_of_an_unknown_one_waits_for_its_value(late, read):
    assert int(as_library(f"rank = {read}")["rank"]) == 3


def test_one_that_was_read_must_not_change(late):
    assert os.environ.get("LATE_PORT") == "1000"
    assert late.allow(VALUES | {"LATE_PORT": "1000"}) and not late.allow(VALUES)


@pytest.mark.parametrize(
    "copy", ["dict(os.environ)", "os.environ.copy()", "list(os.environ.items())"]
)
def test_a_librarys_copy_counts_for_as_long_as_it_is_kept(late, copy):
    library = as_library(f"kept = {copy}")
    assert not late.allow(VALUES)
    library.clear()
    assert late.allow(VALUES)


def test_the_scripts_own_value_stays(late):
    os.environ["LATE_PORT"] = "5"
    late.set(VALUES)
    assert (os.environ["LATE_PORT"], os.environ["LATE_RANK"]) == ("5", "3")
