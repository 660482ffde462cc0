"""Sends and receives on gloo."""

import pytest

OPEN = "dist.init_process_group('gloo'); x = torch.ones(4); size = dist.get_world_size()\n"

CIRCLES = {
    "ring of receives": (3, "dist.recv(x, (rank + 1) % size)", "rank 2: recv from rank 0 at"),
    "tags": (2, "dist.recv(x, 0, tag=2) if rank else dist.send(x, 1, tag=1)", "same tag"),
    "with a collective": (2, "dist.barrier() if rank else dist.recv(x, 1)", "rank 1: barrier"),
    "from any": (2, "dist.recv(x)", "recv from any rank"),
    "objects": (2, "dist.send_object_list([1], 1 - rank)", "send to rank 1"),
    "subgroup": (3, "g = dist.new_group([1, 2])\nif rank: dist.send(x, 3 - rank, group=g)", "rank 1: send to rank 2"),
}  # fmt: skip


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", CIRCLES)
def test_a_circle_of_blocking_calls_is_a_deadlock(run, name):
    ranks, source, line = CIRCLES[name]
    job = run.adjourn(OPEN + source, ranks=ranks).ends(1).says("in a circle", line)
    assert job.cause["kind"] == "mismatch"


HEALTHY = {
    "slow peer": "time.sleep(3 * rank); dist.send(x, 0) if rank else dist.recv(x, 1)",
    "irecv first": """
        big, into = torch.ones(50_000_000), torch.ones(50_000_000)
        for _ in range(12):
            work = dist.irecv(into, 1 - rank); dist.send(big, 1 - rank); work.wait()
    """,
    "thread receives": """
        import threading
        thread = threading.Thread(target=lambda: (time.sleep(4), dist.recv(x.clone(), 1 - rank)))
        thread.start(); dist.send(x, 1 - rank); thread.join()
    """,
}


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_wait_that_will_end_is_left_alone(run, name):
    run.write(HEALTHY[name], "body.py", prelude="")
    run.adjourn(OPEN + "exec(open('body.py').read())").ends(0).never_says("adjourn:")


def test_a_chain_of_waits_leads_to_the_rank_that_is_absent(run):
    source = OPEN + "time.sleep(600) if rank == 2 else dist.recv(x, rank + 1)"
    job = run.adjourn(source, "--hang-timeout=2", ranks=3).ends(1)
    job.says("rank 0: recv from rank 1 at train.py:3", "rank 1: recv from rank 2")
    assert job.cause["ranks"] == [2]


@pytest.mark.slow
def test_a_receive_that_times_out_blames_the_sender(run):
    source = """
        import datetime
        dist.init_process_group('gloo')
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        time.sleep(600) if rank else dist.recv(torch.ones(1), 1, group=group)
    """
    job = run.adjourn(source).ends(1).says("timeout passed while waiting for rank 1")
    assert job.cause["ranks"] == [1]


@pytest.mark.slow
def test_a_receive_into_too_small_a_tensor(run):
    source = OPEN + "dist.recv(x, 0) if rank else dist.send(torch.ones(9), 1)\ndist.barrier()"
    run.adjourn(source).ends(1).says("rank 1: recv from rank 0 at train.py:3 with float32[4]")
