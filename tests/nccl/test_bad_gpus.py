"""Health checks and exclusion, with simulated GPUs that go bad."""

import pytest
from harness import free_port
from machine import launch, logged, require
from node_jobs import c10d
from spare_jobs import TRAIN, Cluster

# The simulated NCCL knows only one machine, so each rank has a GPU beside its gloo group.
USES_GPU = """
    if attempt == 0 and rank == 1:
        open(f"bad-{os.uname().nodename}", "w").close()
    if os.path.exists(f"bad-{os.uname().nodename}"):
        os.environ["SIMGPU_FAIL_AT_KERNEL"] = "3"
    on_cpu = train
    def train(*arguments):
        if os.path.exists("gpus"):
            (torch.ones(4, device="cuda") + 1).sum().item()
        on_cpu(*arguments)
"""


def test_a_node_whose_gpu_keeps_failing_is_replaced(run, network):
    require(simulated=True)
    cluster = Cluster(run, network, source=USES_GPU + TRAIN)
    bad = cluster.nodes.pop(1)
    (run.folder / "gpus").touch()
    bad.ends(69).says("2 failures that look like hardware", "illegal memory access")
    cluster.spares[0].wait_for("attempt 2 trains")
    cluster.ends_equal(cluster.nodes + cluster.spares)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("uncontained", "GPU 1 needs a reset"), ("off-bus", "GPU 1 has gone")],
)
def test_the_check_after_a_failure_finds_a_fault_and_opens_no_context(run, fault, finding):
    require(simulated=True)
    source = f"""
        torch.ones(1, device="cuda")
        for device in 0, 1:
            open(f"{run.folder}/simgpu/{fault}-{{device}}", "w").close()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """
    job = launch(
        run, source, "--max-restarts=1", "--cold", ranks=1, env={"CUDA_VISIBLE_DEVICES": "1"}
    )
    job.ends(0).says(f"is needed, so it stays, though {finding}")
    assert not logged(run, rf"\b{job.process.pid}\b") and logged(run, "context")


@pytest.mark.parametrize("nodes", ["2", "1:2"])
def test_a_node_that_starts_with_a_bad_gpu_takes_part_only_if_it_is_needed(run, nodes):
    require(simulated=True)
    for fault in "contained-0", "lost-1":
        (run.folder / "simgpu" / fault).touch()
    source = """
        say("size", os.environ["WORLD_SIZE"])
        while not os.path.exists("finish"):
            time.sleep(0.02)
    """
    words = run.write(source), free_port(), nodes
    settings = "--rdzv-conf=join_timeout=40,last_call_timeout=1,is_host={}"
    sound = c10d(run, *words, settings.format(1), env={"CUDA_VISIBLE_DEVICES": "0"})
    bad = c10d(run, *words, settings.format(0), env={"CUDA_VISIBLE_DEVICES": "1"})
    if nodes == "2":
        bad.wait_for("size 2").says("is needed, so it takes part, though GPU 1 has gone")
    else:
        bad.ends(69).says("left out of the job: GPU 1 has gone")
    (run.folder / "finish").touch()
    sound.ends(0).says(f"size {nodes[0]}").never_says("so it takes part")
    bad.ends(0 if nodes == "2" else 69)
