import collections
import re
import uuid
from pathlib import Path

import pytest
from harness import Bench
from namespaces import new_network


@pytest.fixture
def run(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    survivors = [process for job in bench.jobs for process in job.processes()]
    for job in bench.jobs:
        job.kill_all()
    assert survivors == []


@pytest.fixture
def fresh(run):
    """As `run`, with ranks that are new interpreters, and with standbys."""
    run.start_method = "spawn"
    return run


@pytest.fixture(params=["adjourn", "torchrun"])
def both(request, run):
    """The library must behave alike under both launchers."""
    return getattr(run, request.param)


@pytest.fixture(params=["adjourn", pytest.param("torchrun", marks=pytest.mark.extra)])
def launcher(request, run):
    """As `both`, but torchrun, which imports torch for every rank, is left to `make test-all`."""
    return getattr(run, request.param)


@pytest.fixture
def network():
    with new_network() as made:
        yield made


@pytest.fixture
def cgroup():
    """A memory cgroup below our own, in version 1 of the interface."""
    own = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    folder = Path("/sys/fs/cgroup/memory", own[1] if own else "none", f"adjourn-{uuid.uuid4().hex}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs root and a version 1 memory cgroup")
    yield folder
    folder.rmdir()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Below `@pytest.mark.ci_runs(N)`, all but a test's first N variants are `extra`."""
    seen = collections.Counter()
    for item in items:
        if (limit := item.get_closest_marker("ci_runs")) and not item.get_closest_marker("extra"):
            seen[item.function] += 1
            if seen[item.function] > limit.args[0]:
                item.add_marker("extra")
