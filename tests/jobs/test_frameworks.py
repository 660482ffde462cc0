"""The real packages, each training a tiny model. `make test-frameworks` runs the slow cases too."""

import importlib.util
import signal
import sys

import pytest
from harness import TESTS

PACKAGES = {
    "accelerate": "accelerate",
    "transformers": "transformers",
    "lightning": "lightning",
    "fabric": "lightning",
}


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


@pytest.fixture(
    params=[
        "accelerate",
        "transformers",
        "lightning",
        pytest.param("fabric", marks=pytest.mark.extra),
    ]
)
def train(request, run):
    require(PACKAGES[request.param])
    script = TESTS / "frameworks" / f"with_{request.param}.py"
    return lambda fault, form="unchanged", *flags: run.launch(
        *flags, script, fault, form, env={"HF_HUB_OFFLINE": "1"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        "accelerate",
        *(
            pytest.param(each, marks=pytest.mark.extra)
            for each in ("transformers", "lightning", "fabric")
        ),
    ],
    indirect=True,
)
def test_standbys_resume_from_the_frameworks_checkpoint(fresh, train):
    job = train("raises_when_told", "unchanged", "--max-restarts=1").wait_for("READY")
    standbys = fresh.ready_standbys(job, 2)
    for each in standbys:  # they have got past every import
        name, line = each.location.split(":")
        lines = (TESTS / "frameworks" / name).read_text().splitlines()
        assert name.startswith("with_") and int(line) > lines.index("def train():")
    (fresh.folder / "strike").touch()
    job.ends(0).says("failed at common.py:", "rank 0 trained steps 3 to 7")
    job.says(*(f"in process {each.process.pid}" for each in standbys))
    assert job.cause["ranks"] == [1] and job.output.count("Traceback") == 1


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("form", ["unchanged", pytest.param("block", marks=pytest.mark.extra)])
def test_a_clean_run(train, form):
    train("none", form).ends(0).says("rank 1 trained steps 0 to 7").never_says("adjourn:")


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "fault", "kind"),
    [
        ("unchanged", "returns", "left"),
        ("block", "raises", "exception"),
        pytest.param("unchanged", "raises", "exception", marks=pytest.mark.extra),
        pytest.param("block", "returns", "left", marks=pytest.mark.extra),
    ],
)
def test_one_rank_fails_or_returns_early(train, form, fault, kind):
    job = train(fault, form).ends(1)
    assert (job.cause["kind"], job.cause["ranks"]) == (kind, [1])
    assert job.output.count("Traceback") == (kind == "exception"), job.output


@pytest.mark.ci_runs(1)
@pytest.mark.slow
def test_a_retry_in_the_process(train):
    job = train("raises", "attempts").ends(0).says("rank 0 trained steps 3 to 7")
    assert job.cause["ranks"] == [1]


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "number", "status"),
    [
        ("unchanged", signal.SIGTERM, 143),
        ("block", signal.SIGINT, 130),
        pytest.param("unchanged", signal.SIGINT, 130, marks=pytest.mark.extra),
        pytest.param("block", signal.SIGTERM, 143, marks=pytest.mark.extra),
    ],
)
def test_a_signal(train, form, number, status):
    job = train("signal", form).wait_for("READY", 2).send(number).ends(status)
    job.never_says("Traceback", "had to be killed", "did not stop")


def test_a_trackers_data_survives_a_fault(run):
    require("accelerate")
    run.adjourn(
        """
        from accelerate import Accelerator
        from accelerate.tracking import GeneralTracker
        class Tracker(GeneralTracker):
            name, requires_logging_directory, tracker = "mine", False, None
            def store_init_configuration(self, values): pass
            def finish(self): say("tracker finished on", rank)
        with adjourn.process_group() as group:
            accelerator = Accelerator(cpu=True, log_with=Tracker())
            accelerator.init_trackers("project")
            for tracker in accelerator.trackers:
                group.on_close(tracker.finish)
            dist.barrier()
            assert rank == 0, "bad batch"
            dist.barrier()
        """
    ).ends(1).says("tracker finished on 0")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [("raise ValueError('bad frame')", "exception"), ("dist.barrier()", "mismatch")],
)
def test_a_console_script_gets_the_guard(run, mistake, kind):
    package = f"""
        import os
        LOCAL_RANK = int(os.environ["LOCAL_RANK"])
        import torch, torch.distributed as dist
        def main():
            dist.init_process_group("gloo")
            if LOCAL_RANK == 1:
                {mistake}
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
    """
    run.write(package, "site-packages/potential.py", prelude="")
    run.write(
        f"#!{sys.executable}\nimport sys\nfrom potential import main\nsys.exit(main())",
        "bin/dp",
        prelude="",
    )
    (run.folder / "bin/dp").chmod(0o755)
    env = {"PYTHONPATH": str(run.folder / "site-packages")}
    job = (
        run.launch("--no-python", "bin/dp", "--pt", "train", ranks=3, env=env)
        .ends(1)
        .says("potential.py:7")
    )
    assert (job.cause["kind"], job.cause["ranks"]) == (kind, [1])
