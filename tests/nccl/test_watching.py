"""Stragglers and progress, where the host runs ahead of the device."""

import pytest
from harness import ROOT, events_in
from machine import IS_LEGACY, launch, require

JOB = ROOT / "chaos" / "straggler_job.py"
OPEN = """
    torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
    dist.all_reduce(x := torch.ones(4, device="cuda")); x.cpu()
"""


@pytest.mark.parametrize(("form", "where"), [("gpu", "on its device"), ("code", "in its own code")])
@pytest.mark.ci_runs(1)
def test_a_straggler_is_named(run, form, where):
    require(2, separate=True)
    if form == "gpu" and not IS_LEGACY:
        pytest.skip("nccl2 does not tell when a collective starts")
    env = {"TORCH_NCCL_ENABLE_TIMING": "1"} if form == "gpu" else {}
    job = run.launch(JOB, form, "--device=cuda", "--slow=1", "--by=1", env=env)
    job.wait_for("keep waiting for rank 1")
    (run.folder / "stop").touch()
    job.ends(0).says(f"Rank 1 spends the extra time {where}")


def test_collectives_are_not_timed_unless_the_user_asks(run):
    source = """
    import pickle
    dump = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())
    say("timed:", any(entry["time_discovered_started_ns"] or "duration_ms" in entry for entry in dump["entries"]))
    """
    if not IS_LEGACY:
        pytest.skip("nccl2 has no such setting")
    launch(run, OPEN + source).ends(0).never_says("timed: True")
    launch(run, OPEN + source, env={"TORCH_NCCL_ENABLE_TIMING": "1"}).ends(0).says("timed: True")


def test_queued_collectives_are_progress_until_the_last_has_completed(run):
    source = """
    for _ in range(16):
        torch.cuda._sleep(5 * 10**8); dist.all_reduce(x)
    x.cpu(); say("drained")
    time.sleep(600)
    """
    job = launch(run, OPEN + source, "--progress-timeout=4", "--events=log").ends(1)
    assert job.says("drained").cause["location"] == "train.py:8"
    assert "first_step" in [event["event"] for event in events_in(run.folder / "log")]


def test_replays_of_a_graph_are_no_lack_of_progress(run):
    """The capture also begins while torch's watchdog still queries a collective's start."""
    source = """
    dist.all_reduce(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        time.sleep(0.3); dist.all_reduce(x)
    for _ in range(70):
        graph.replay(); time.sleep(0.1)
    x.cpu(); del graph
    """
    job = launch(run, OPEN + source, "--progress-timeout=3").ends(0)
    job.says("--progress-timeout has no effect while the job uses CUDA graphs")
