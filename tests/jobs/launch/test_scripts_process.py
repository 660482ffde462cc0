"""The process is the script's: what it may do there, and with whom it may form groups."""

import sys

import pytest
from harness import free_port

SUM = "x = torch.ones(1); dist.all_reduce(x); say('sum', x.item())"


def test_descriptors_that_the_script_closes_and_reuses_stay_its_own(run):
    job = run.adjourn(
        """
        import fcntl
        def reuse(name):
            os.closerange(3, 1024)
            file = os.open(name, os.O_WRONLY | os.O_CREAT)
            for number in [*range(file + 1, 40), *range(955, 970)]:
                fcntl.fcntl(file, fcntl.F_DUPFD, number)  # dup2 would race with any thread's open()
        for phase in "ab":
            reuse(f"{phase}{rank}.bin")
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
        assert rank == 0, "still named"
        time.sleep(600)
        """
    )
    job.ends(1).says("AssertionError: still named").never_says("had to be killed")
    assert [path.read_bytes() for path in run.folder.glob("*.bin")] == [b""] * 4


@pytest.mark.slow
def test_the_exit_status_is_pythons_for_any_object(run):
    run.adjourn(
        'dist.init_process_group("gloo"); sys.exit([256, False, None][rank])', ranks=3
    ).ends(0)
    run.adjourn("sys.exit(torch.zeros(2))", ranks=1).ends(1).says("tensor([0., 0.])")


@pytest.mark.slow
def test_a_failure_reaches_a_script_that_handles_sigurg_itself(run):
    run.adjourn(
        """
        signal.signal(signal.SIGURG, lambda *_: say("handler ran"))
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            assert rank == 0
            time.sleep(600)
        finally:
            say("finally", rank)
        """
    ).ends(1).says("finally 0").never_says("handler ran")


@pytest.mark.slow
def test_under_gevent_the_guard_steps_aside_once_and_a_failure_still_ends_the_job(fresh):
    source = """
        from gevent import monkey; monkey.patch_all()
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            assert dist.get_rank() == 0, "bad batch"
            time.sleep(600)
        finally:
            print(f"finally {dist.get_rank()}", flush=True)
    """
    job = fresh.launch(fresh.write(source, prelude="")).ends(1).says("bad batch", "finally 0")
    assert job.says("the guard is off").output.count("the guard is off") == 1


@pytest.mark.slow
def test_the_library_under_gevent(run):
    source = f"""
        from gevent import monkey; monkey.patch_all()
        import time, torch, torch.distributed as dist, adjourn
        say = print
        for attempt in adjourn.attempts(2):
            with attempt as group:
                assert group.attempt or group.rank, "a passing fault"
                time.sleep(2 * group.rank)
                {SUM}
    """
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    name = run.write(source, prelude="")
    for job in [run.start(sys.executable, name, env={**env, "RANK": r}) for r in "01"]:
        job.ends(0).says("sum 2.0")


@pytest.mark.slow
def test_each_rank_may_pair_with_a_process_that_is_not_the_jobs(run):
    """The groups have the job's size, and each store is served by the other process, late."""
    ports = free_port(), free_port()
    outsider = run.write(
        f"""
        port = {ports}[0 if os.fork() else 1]
        while not os.path.exists("calling1"):
            time.sleep(0.01)
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{port}}", rank=0, world_size=2)
        time.sleep(3 if port == {ports[0]} else 0)
        {SUM}
        dist.destroy_process_group()
        port == {ports[0]} and os.wait()
        """,
        "outsider.py",
    )
    others = run.start(sys.executable, outsider, env={"GLOO_SOCKET_IFNAME": "lo"})
    job = run.adjourn(
        f"""
        open(f"calling{{rank}}", "w").close()
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{{ports}[rank]}}", rank=1, world_size=2)
        {SUM}
        dist.destroy_process_group()
        """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.ends(0).lines == others.ends(0).lines == ["sum 2.0"] * 2


@pytest.mark.slow
def test_a_file_store_that_a_failed_attempt_has_left_does_not_block_the_restart(run):
    run.adjourn(
        f"""
        dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        {SUM}
        """,
        "--max-restarts=1",
    ).ends(0).says("sum 2.0")


@pytest.mark.slow
def test_a_rank_that_serves_the_scripts_store_stays_for_its_peers(run):
    run.adjourn(
        f"""
        store = dist.TCPStore("127.0.0.1", {free_port()}, 2, is_master=rank == 1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        kept = dist.group.WORLD
        if rank == 0:
            try:
                dist.barrier()
            except RuntimeError:
                time.sleep(1)
            say("count", store.add("count", 1))
        dist.destroy_process_group()
        """
    ).ends(0).says("count 1").never_says("adjourn:")


@pytest.mark.slow
def test_without_a_launcher_too_whichever_rank_serves_it(run):
    source = f"""
        serve = lambda: dist.TCPStore("127.0.0.1", {free_port()}, 3, is_master=rank == 1)
        with adjourn.process_group(store=serve()):
            if rank == 0:  # it cannot be sure that it is not the server, and is slow to ask
                from adjourn._control.store_client import StoreClient
                count = StoreClient.count
                StoreClient.count = lambda *args: time.sleep(0.3) or count(*args)
            time.sleep(rank)
        if rank == 1:
            os._exit(0)
    """
    for job in run.by_hand(source, ranks=3):
        assert job.ends(0).lines == []
