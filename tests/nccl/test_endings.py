"""Abort gets through, a finished job stays finished, and no rank touches another's GPU."""

import os

import pytest
from machine import ASSUMPTIONS, IS_SIMULATED, launch, logged, require, script

GRAPH = """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
        dist.all_reduce(x := torch.ones(1, device="cuda")); x.item()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x)
        graph.replay()
        say("sum", x.item())
"""


def test_a_live_graph_does_not_keep_a_finished_job_from_ending(run):
    job = launch(run, GRAPH, "--close-timeout=1", "--max-restarts=1").ends(0)
    assert job.lines.count("sum 4.0") == 2 and job.report["attempts"] == [{"cause": None}]
    if IS_SIMULATED:
        job.says("was given up")


def test_the_code_after_a_blocked_destroy_runs_and_can_open_a_group(run):
    require(2, simulated=True)
    source = """
        import gpus
        with adjourn.process_group(close_timeout=1) as group:
            dist.all_reduce(x := torch.ones(1, device=group.device)); x.item()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(x)
        with adjourn.process_group(close_timeout=1):
            del graph  # which lets the first destroy return
            time.sleep(0.5)
            dist.all_reduce(x)
            say("sum", x.item())
            with torch.cuda.graph(lives_until_exit := torch.cuda.CUDAGraph()):
                dist.all_reduce(x)
    """
    run.torchrun(source).ends(0).says("was given up", "sum 4.0")


def test_a_receive_with_no_sender_does_not_fail_a_finished_job(run):
    launch(
        run,
        """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
        x = torch.ones(1, device="cuda")
        dist.send(x, 0) if rank else dist.recv(x, 1)
        work = rank or dist.irecv(x, 1)
        """,
        "--close-timeout=1",
    ).ends(0)


@pytest.mark.parametrize("settings", ["default", *ASSUMPTIONS])
@pytest.mark.ci_runs(1)
def test_a_failure_while_peers_are_in_backward_or_destroy_a_subgroup(run, settings):
    require(2, simulated=settings != "default")
    job = launch(
        run,
        """
        for attempt in adjourn.attempts(7):
            with attempt as group:
                sub = dist.new_group()
                dist.all_reduce(torch.ones(1, device=group.device), group=sub)
                net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6))).to(group.device)
                for layer in net:
                    layer.weight.register_hook(lambda _: time.sleep(0.03))
                model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4)
                for step in range(3):
                    loss = model(torch.ones(8, device=group.device)).sum()
                    if (rank, step) == (1, 2) and group.attempt < 6:
                        time.sleep(0.04 * group.attempt)
                        raise RuntimeError("a passing fault")
                    if step == 2 and group.attempt % 2:
                        dist.destroy_process_group(sub)
                    loss.backward()
                say("finished attempt", group.attempt, net[0].weight.grad.sum().item())
        """,
        env=ASSUMPTIONS.get(settings),
    )
    job.ends(0).says("finished attempt 6").never_says("its process is ended")
    assert [each["cause"] and each["cause"]["ranks"] for each in job.report["attempts"]] == [
        *[[1]] * 6,
        None,
    ]


def test_a_hook_in_backward_that_is_blocked_on_the_device_does_not_prevent_the_abort(run):
    launch(
        run,
        """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
        dist.barrier(); time.sleep(0.5 * rank)
        assert rank == 0, "bad batch"
        def communicate(gradient):
            for _ in range(5000):  # until the launch queue is full
                dist.all_reduce(gradient)
        weight = torch.ones(1, device="cuda", requires_grad=True)
        weight.register_hook(communicate)
        try:
            (weight * 2).sum().backward()
            weight.grad.item()
        finally:
            say("finally", rank)
        """,
    ).ends(1).says("finally 0").never_says("its process is ended")


def test_a_pipeline_with_lazy_communicators_ends_without_garbage(run):
    """The legacy backend aborts these one by one, so the first can wait behind another's kernel."""
    launch(
        run,
        """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl")
        dist.all_reduce(x := torch.ones(1, device="cuda"))
        dist.send(x, 0) if rank else dist.recv(x, 1)
        x.item(); time.sleep(0.5 * rank)
        assert rank == 0, "bad batch"
        dist.all_reduce(x)
        say("READ", x.item())
        """,
    ).ends(1).says("bad batch").never_says("READ", "in time")


def test_a_crash_in_a_collective_gets_no_hint_about_gloo(run):
    launch(
        run,
        """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
        dist.barrier()
        threading.Timer(0.3, os.abort).start() if rank else time.sleep(60)
        dist.barrier()
        """,
    ).ends(134).says("SIGABRT at train.py:5").never_says("gloo aborted")


def test_a_borrowed_world_does_not_block_the_abort_of_a_subgroup(run):
    launch(
        run,
        """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", device_id=gpus.mine)
        try:
            with adjourn.process_group() as group:
                dist.all_reduce(x := torch.ones(1, device=group.device), group=dist.new_group())
                dist.barrier()
                assert rank == 0, "bad batch"
                dist.all_reduce(x)
                say("READ", x.item())
        finally:
            say("finally", rank)
        """,
    ).ends(1).says("finally 0").never_says("READ", "its process is ended")


@pytest.mark.parametrize("fails", [False, True])
def test_a_script_that_never_sets_its_device_gets_no_context_on_gpu_0(run, fails):
    require(3, simulated=True, separate=True)
    launch(
        run,
        f"""
        dist.init_process_group("nccl")
        dist.all_reduce(x := torch.ones(1).to(rank))
        time.sleep(0.3)
        assert not ({fails} and rank == 2)
        dist.all_reduce(x)
        torch.save(x, f"shard-{{rank}}")
        """,
        ranks=3,
    ).ends(int(fails))
    assert sorted(logged(run, r"context created on GPU (\d)")) == ["0", "1", "2"]


def test_device_id_none_opts_out_of_eager_init(run):
    job = launch(
        run,
        """
        import functools, torch.distributed.distributed_c10d as c10d
        real = c10d._new_process_group_helper
        c10d._new_process_group_helper = functools.wraps(real)(
            lambda *args, **options: (say("device_id", options["device_id"]), real(*args, **options))[1]
        )
        with adjourn.process_group(device_id=None) as group:
            assert group.device == torch.device("cuda", gpus.mine)
            dist.all_reduce(x := torch.ones(1, device="cuda"))
            say("sum", x.item())
        """,
    )
    assert job.ends(0).says("sum 2.0").lines.count("device_id None") == 2


def test_two_ranks_share_one_gpu_with_host_ids_of_their_own(run):
    source = """
        with adjourn.process_group() as group:
            dist.all_reduce(x := torch.ones(1, device=group.device))
            say(group.device, x.item())
    """
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run.launch(script(run, source), env={"CUDA_VISIBLE_DEVICES": first}).ends(0).says("cuda:0 2.0")
