"""New interpreters and standbys, with one GPU."""

import pytest
from machine import IS_SIMULATED, logged
from standby_jobs import fail, paused_at, pids, start

from adjourn._os import nvml

pytestmark = pytest.mark.usefixtures("fresh")


def test_one_gpu_is_bound_destroyed_aborted_and_opened_again(run):
    run.adjourn(
        """
        for fails in (False, True, False):
            try:
                with adjourn.process_group() as group:
                    assert (dist.get_backend(), str(group.device)) == ("nccl", "cuda:0")
                    dist.all_reduce(torch.ones(1, device=group.device), group=dist.new_group())
                    assert not fails, "bad batch"
            except AssertionError:
                assert fails
        """,
        ranks=1,
    ).ends(0).says("bad batch")


def test_a_restart_can_use_the_gpu_and_a_forgotten_destroy_is_done(run):
    run.adjourn(
        """
        dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        dist.all_reduce(torch.ones(1, device="cuda"))
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
        "--max-restarts=1",
        ranks=1,
    ).ends(0).says("restarting (1 of 1)")
    assert not IS_SIMULATED or logged(run, "(abort|destroy) done") == ["abort", "destroy"]


def test_a_standby_holds_no_context_and_uses_the_gpu_at_its_turn(run):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        dist.all_reduce(torch.ones(1, device="cuda"))
    """
    job = start(run, source)
    standbys = run.ready_standbys(job, 1)
    assert not nvml.memory_by_pid().get(standbys[0].process.pid)
    assert fail(run, job) == pids(standbys)


@pytest.mark.parametrize("then", ["", "torch.ones(1, device='cuda')"])
@pytest.mark.ci_runs(1)
def test_asking_for_the_capability_is_not_opening_a_context(run, then):
    library = f"import torch; torch.cuda.get_device_capability()\n{then}"
    job = start(
        run,
        "import library\nprint('on the GPU', library.torch.ones(1).cuda().item())",
        library=library,
    )
    standbys = paused_at(run, job, "train.py:2" if then else "train.py:3")
    assert not nvml.memory_by_pid().get(standbys[0].process.pid)
    assert not IS_SIMULATED or len(logged(run, "context created")) == 1
    assert fail(run, job) == pids(standbys) and job.lines.count("on the GPU 1.0") == 2
    job.never_says("no standbys")


def test_an_import_that_opens_a_context_past_torch_is_named(run):
    library = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0); cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)"
    job = start(run, "import library", library=library)
    job.wait_for("the import of library at train.py:2 opens a CUDA context")
    assert len(fail(run, job)) == 1
