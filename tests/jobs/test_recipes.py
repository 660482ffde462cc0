"""The recipes of the manual's page on wrappers, each with the real tool."""

import importlib.util
import os
import sys

import pytest
from harness import BIN, free_port

pytestmark = pytest.mark.slow

DEADLOCK = (
    "dist.init_process_group('gloo')\ndist.barrier() if rank else dist.all_reduce(torch.ones(1))"
)
FAILS_ONCE = """
    dist.init_process_group('gloo'); dist.barrier()
    if rank and not os.path.exists('failed'): open('failed', 'w').close(); 1 / 0
    dist.barrier(); say('trained')
    os._exit(0)  # no guard closes this group, so torch may abort at interpreter shutdown
"""
UV = "uv", "run", "--offline", "--no-project", "--no-cache", "--python", sys.executable
DEEPSPEED = BIN.parent / "deepspeed"  # apart, since other frameworks would import it


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def test_uv_run_behind_the_launcher(run):
    require("uv")
    job = run.launch("--no-python", *UV, run.write(DEADLOCK)).ends(1)
    job.says("rank 1: barrier at train.py:3")


def test_uv_run_before_the_launcher(run):
    require("uv")
    job = run.start(*UV, "adjourn", "run", "--nproc-per-node=2", run.write(DEADLOCK))
    job.ends(1).says("rank 1: barrier at train.py:3")


def test_accelerate_launch_behind_the_launcher(run):
    require("accelerate")
    source = """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        if accelerator.is_main_process: accelerator.gather(torch.ones(1))
        accelerator.wait_for_everyone()
    """
    launch = "accelerate", "launch", "--num_processes=1", "--cpu"
    job = run.launch("--no-python", *launch, run.write(source)).ends(1)
    job.says("deadlock", "at train.py:4", "at train.py:5").never_says("had to be killed")


def test_a_launcher_behind_the_launcher_gets_restarts(run):
    """As `accelerate launch --multi_gpu` is, which calls torchrun's code."""
    inner = "torchrun", "--nproc-per-node=2", "--master-port", free_port()
    job = run.launch("--max-restarts=1", "--no-python", *inner, run.write(FAILS_ONCE), ranks=1)
    assert job.ends(0).says("ranks of its own").output.count("trained\n") == 2


@pytest.fixture
def deepspeed():
    if not DEEPSPEED.exists():
        pytest.skip("needs deepspeed, which `make test-slow` installs")
    path = os.pathsep.join([str(BIN), str(DEEPSPEED / "bin"), os.environ["PATH"]])
    return {"PYTHONPATH": str(DEEPSPEED), "PATH": path, "DS_ACCELERATOR": "cpu"}


WITH_DEEPSPEED = """
    import deepspeed; deepspeed.ops.__compatible_ops__.clear()  # or it compiles for minutes
    deepspeed.init_distributed('gloo')
    net = torch.nn.Linear(4, 4)
    engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), config={'train_batch_size': 2})
    for step in range(3):
        if rank and step and not os.path.exists('failed'): open('failed', 'w').close(); 1 / 0
        engine.backward(engine(torch.ones(1, 4)).sum()); engine.step()
    say('trained')
"""


def test_deepspeed_with_its_launcher_replaced(fresh, deepspeed):
    job = fresh.adjourn(WITH_DEEPSPEED, "--max-restarts=1", env=deepspeed).ends(0)
    assert (job.cause["ranks"], job.cause["location"]) == ([1], "train.py:7")
    assert job.output.count("trained\n") == 2


def test_deepspeeds_launcher_behind_ours(run, deepspeed):
    inner = "deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "--no_local_rank"
    flags = "--max-restarts=1", "--no-python"
    # These ranks have no guard to close their group, so torch may abort at interpreter shutdown.
    script = run.write(WITH_DEEPSPEED + "    os._exit(0)\n")
    job = run.launch(*flags, *inner, script, ranks=1, env=deepspeed).ends(0)
    assert job.says("ranks of its own").output.count("trained\n") == 2


def test_hydra(run):
    require("hydra")
    source = """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            dist.init_process_group('gloo')
            assert rank != config.bad, 'bad batch'
            dist.barrier()
        main()
    """
    job = run.launch(run.write(source), "+bad=1").ends(1).says("failed at train.py:6")
    assert job.cause["ranks"] == [1] and "bad batch" in job.cause["message"]


def test_debugpy(fresh):
    require("debugpy")
    line = (
        f"python -m debugpy --listen 127.0.0.1:$((RANK ? {free_port()} : {free_port()})) train.py"
    )
    fresh.write(DEADLOCK)
    job = fresh.launch("--no-python", "sh", "-c", line).ends(1)
    job.says("rank 1: barrier at train.py:3")
