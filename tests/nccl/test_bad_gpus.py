"""Health checks and exclusion, with simulated GPUs that go bad."""

import pytest
from machine import launch, logged, require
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
    [("ecc", "GPU 1 has 1 uncorrected memory error"), ("lost", "GPU 1 has gone")],
)
@pytest.mark.in_ci("ecc")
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
