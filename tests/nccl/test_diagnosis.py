"""Deadlocks on the device are proved, and healthy jobs that look like them are left alone."""

import signal

import pytest
import torch
from machine import IS_LEGACY, launch

OPEN = """
        torch.cuda.set_device(gpus.mine); dist.init_process_group({}, device_id=gpus.mine)
        dist.all_reduce(x := torch.ones(4, device="cuda")); x.cpu()
"""
NCCL, MIXED = OPEN.format("'nccl'"), OPEN.format("'cpu:gloo,cuda:nccl'")
LATE = 4  # seconds: twice what a diagnosis takes
HEALTHY = {
    "uneven all_gather": f"""{NCCL}
        time.sleep({LATE} * (rank == 2))
        parts = [torch.empty(size, device="cuda") for size in (1, 2, 3)]
        dist.all_gather(parts, torch.ones(rank + 1, device="cuda"))
        parts[2].cpu()
    """,
    # Rank 0's saver has made its call on gloo before the others' have.
    "saver thread": f"""{MIXED}
        saver = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)])
        if rank == 0:
            saver.start(); time.sleep(0.2)
        torch.cuda._sleep({LATE} * 10**9 * (rank == 2))
        dist.all_reduce(x); dist.all_reduce(x[:2]); x.cpu()
        rank and saver.start()
        saver.join()
    """,
    # Rank 0 replays what the others run eagerly.
    "graph": f"""{NCCL}
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x)
        dist.all_reduce(x) if rank else graph.replay()
        x.cpu()
        torch.cuda._sleep({LATE} * 10**9 * (rank == 2))
        dist.all_reduce(x[:2]); dist.all_reduce(x[:3]); x.cpu()
        del graph
    """,
    # The recorder is read while a collective is unfinished and a capture is under way.
    "capture": f"""{NCCL}
        time.sleep({LATE} * (rank == 2))
        work = dist.all_reduce(x, async_op=True)
        y, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(); y += 1; time.sleep(2 * (rank < 2)); graph.capture_end()
        work.wait()
    """,
    "a timeout that the user has turned off": f"""
        import datetime; os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"{NCCL}
        group = dist.new_group(timeout=datetime.timedelta(seconds=1))
        dist.all_reduce(x, group=group); x.cpu()
        time.sleep({LATE} * (rank == 2))
        dist.all_reduce(x, group=group); x.cpu()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.ci_runs(2)
def test_no_false_alarm(run, name):
    launch(run, HEALTHY[name], ranks=3).ends(0).never_says("adjourn: ")


def test_a_mismatch_after_coalesced_calls_in_a_split_group_without_importing_inductor(run):
    job = launch(
        run,
        f"""{NCCL}
        group = dist.split_group(split_ranks=[[0, 1]])
        for _ in range(12):
            dist.all_gather([x[:1].clone(), x[:2].clone()], x[: rank + 1], group=group)
        before = "torch._inductor" in sys.modules
        try:
            dist.broadcast(x, 0, group=group) if rank else dist.all_reduce(x, group=group)
            x.cpu()
        finally:
            say("imported:", ("torch._inductor" in sys.modules) != before)
        """,
        "--start-method=spawn",
    )
    job.ends(1).says(
        "rank 1: broadcast at train.py:10",
    )
    assert job.output.count("imported: False") == 2
    assert job.cause["kind"] == "mismatch"


def test_where_numbers_cannot_be_compared_a_mismatch_gets_only_a_notice(run):
    source = f"""
        from adjourn._model import timeouts; timeouts.NOTICE_SECONDS = 4{NCCL}
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += 1
        dist.broadcast(x, 0) if rank else dist.all_reduce(x)
        x.cpu()
    """
    job = launch(run, source).wait_for("no failure yet").wait_for("rank 1: broadcast at train.py:8")
    assert job.send(signal.SIGINT).ends(130).cause["kind"] == "interrupt"


def test_a_rank_that_skips_a_split_is_named(run):
    job = launch(run, f"{NCCL}        rank or dist.split_group(split_ranks=[[0, 1]])")
    job.ends(1).never_says("in time")
    assert (job.cause["kind"], job.cause["ranks"]) == ("left", [1])


def test_a_wait_in_nccls_lazy_init_obeys_the_hang_timeout(run):
    source = """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl")
        time.sleep(600 * rank)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    """
    job = launch(run, source, "--hang-timeout=2").ends(1).says("for rank 1", "at train.py:4")
    assert (job.cause["kind"], job.cause["ranks"]) == ("stall", [1])


def test_a_wrong_world_size_is_named_at_the_first_collective(run):
    source = """
        torch.cuda.set_device(gpus.mine); dist.init_process_group("nccl", rank=rank, world_size=3)
        dist.all_reduce(x := torch.ones(1, device="cuda")); x.cpu()
    """
    job = launch(run, source).ends(1).says("passed world_size=3 to init, but 2 ranks were started")
    job.never_says("had to be killed")


def test_a_receive_names_the_rank_that_it_waits_for(run):
    source = f"""{NCCL}
        dist.recv(x, 0) if rank == 2 else rank or dist.send(x, 2); x.cpu()
        dist.recv(x, 0) if rank == 2 else time.sleep(600)
        x.cpu()
    """
    job = launch(run, source, "--hang-timeout=4", ranks=3).ends(1).says("rank 2: recv from rank 0")
    assert job.cause["ranks"] == [0]


def test_each_group_has_its_own_timeout_inside_attempts(run):
    job = launch(
        run,
        """
        from datetime import timedelta
        for attempt in adjourn.attempts(2, timeout=timedelta(seconds=2)):
            with attempt as group:
                x = torch.ones(1, device=group.device)
                patient = [dist.new_group(backend=name, timeout=timedelta(hours=2)) for name in ("gloo", "nccl")]
                dist.barrier(patient[1])
                if group.attempt == 0:
                    for each, data in zip(patient, (x.cpu(), x)):
                        time.sleep(4 * rank)
                        dist.all_reduce(data, group=each); x.item()
                    dist.barrier()
                    say("waited")
                    time.sleep(600 * rank)
                dist.all_reduce(x)
                say("attempt", group.attempt, x.item())
        """,
    )
    job.ends(0).says("waited\n", "attempt 1 2.0")
    assert (job.cause["ranks"], job.cause["location"]) == ([1], "train.py:14")


def test_the_import_that_torch_starts_after_a_timeout_does_not_fail_the_retry(run):
    job = launch(
        run,
        """
        import sys
        from datetime import timedelta
        def slow_disk(event, arguments):
            if event == "import" and arguments[0] == "torch._dynamo.convert_frame":
                time.sleep(3)
        sys.addaudithook(slow_disk)
        for attempt in adjourn.attempts(2, timeout=timedelta(seconds=2)):
            with attempt as group:
                x = torch.ones(1, device=group.device)
                dist.barrier()
                if group.attempt == 0:
                    time.sleep(600 * rank)
                dist.all_reduce(x)
                say("attempt", group.attempt, x.item())
        """,
    )
    job.ends(0).says("attempt 1 2.0")


def test_a_sticky_error_is_named_although_the_script_never_calls_the_gpu_again(run):
    job = launch(
        run,
        f"""{NCCL}
        index = torch.tensor([9 * rank], device="cuda")
        torch.cuda._sleep(2 * 10**8)
        dist.all_reduce(x.index_select(0, index))
        time.sleep(600)
        """,
    )
    job.ends(1).never_says("SIGABRT")
    assert job.cause["ranks"] == [1] and "device-side assert" in job.cause["message"]


@pytest.mark.parametrize("variable", ["TORCH_NCCL_BLOCKING_WAIT", "TORCH_DIST_USE_NCCL2"])
def test_it_is_said_once_when_there_is_no_diagnosis(run, variable):
    if variable.endswith("NCCL2") and not (torch.__version__ >= "2.14" and IS_LEGACY):
        pytest.skip("needs a torch whose nccl2 has no flight recorder")
    source = f"{NCCL}        dist.new_group(); assert rank == 0; dist.all_reduce(x); x.cpu()"
    job = launch(run, source, env={variable: "1"}).ends(1)
    assert job.output.count("go undiagnosed") == 1 and job.cause["ranks"] == [1]


@pytest.mark.skipif(IS_LEGACY, reason="its recorder is new in torch 2.16")
def test_nccl_lazy_is_diagnosed(run):
    source = OPEN.format("'nccl-lazy'") + "        dist.all_reduce(x[: rank + 1]); x.cpu()"
    assert launch(run, source).ends(1).cause["kind"] == "mismatch"
