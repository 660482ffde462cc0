"""`keep()` where the host runs ahead of the device, and an abort releases unreduced gradients."""

import sys

import pytest
from harness import ROOT
from kept_jobs import ends_equal, is_right, launch
from machine import ASSUMPTIONS, CASES, require

AHEAD = """
    import gpus
    torch.cuda.set_device(gpus.mine); toy.device = torch.device("cuda", gpus.mine)
    def work(attempt):
        objects = build(broadcast_buffers=False)
        state = adjourn.keep(**objects)
        def at(moment, step):
            if (attempt, moment, step, rank) == (0, "start", 4, 1):
                time.sleep(1)  # so that rank 0 has queued all of this step that it can
                {fault}
        train(objects, state, 7, at)
        check(objects, 7, broadcast_buffers=False)
"""
RESTART = """
    dist.init_process_group("nccl")
    work(attempt)
    dist.destroy_process_group()
"""
RETRY = """
    for each in adjourn.attempts(2, backend="nccl"):
        with each as group:
            work(group.attempt)
"""


@pytest.mark.parametrize(
    ("fault", "form", "settings"),
    [
        ("kill()", RESTART, ASSUMPTIONS["harsher"]),
        ("raise ValueError", RETRY, ASSUMPTIONS["milder"]),
    ],
    ids=["kill, harsher", "retry, milder"],
)
def test_an_update_behind_a_stuck_all_reduce_never_runs(run, fault, form, settings):
    require(2)
    job = launch(run, AHEAD.format(fault=fault) + form, env=settings)
    ends_equal(job).says("resuming at step 4 from memory; no step is lost")


def test_no_note_is_made_inside_a_graphs_capture(run):
    require(2)
    is_right(run.launch(CASES / "keep_with_a_captured_step.py")).never_says("warning: keep")


def test_replays_of_a_graph_are_kept_by_snapshots(run):
    require(1)
    source = """
        net = nn.Linear(1, 1, bias=False).cuda()
        nn.init.zeros_(net.weight)
        optimizer = torch.optim.SGD(net.parameters(), lr=1.0, foreach=False)
        x = torch.ones(1, 1, device="cuda")
        state = adjourn.keep(every=2)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            (-net(x)).sum().backward()
            optimizer.step()
        for step in state.resume(range(8)):
            if (attempt, step) == (0, 5):
                raise OSError("a passing fault")
            graph.replay()
            state.commit()
        say("weight", net.weight.item())
    """
    launch(run, source, ranks=1).ends(0).says("resuming at step 4 from memory", "weight 8.0")


def test_an_offloaded_model_keeps_the_gpus_generator(run):
    require(1)
    job = run.launch("--max-restarts=1", CASES / "offloaded_generator.py", ranks=1)
    job.ends(0).says("RIGHT", "no step is lost")


@pytest.mark.parametrize("form", ["ddp-gpu", "fsdp2-gpu"])
@pytest.mark.ci_runs(1)
def test_a_storm_with_kept_state(run, form):
    require(3)
    job = run.start(sys.executable, ROOT / "chaos" / "kept.py", form, "--faults=6")
    job.ends(0, seconds=400).says("weights equal")
