import pytest
from harness import Bench


@pytest.fixture
def run(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    survivors = [process for job in bench.jobs for process in job.processes()]
    for job in bench.jobs:
        job.kill_all()
    assert survivors == []


@pytest.fixture(params=["adjourn", "torchrun"])
def launcher(request, run):
    """The library must behave alike under both."""
    return getattr(run, request.param)
