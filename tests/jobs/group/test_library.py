"""`process_group()` on real gloo groups."""

import signal

import pytest


def test_a_world_of_one_under_plain_python(run):
    run.python(
        """
        with adjourn.process_group() as group:
            dist.all_reduce(torch.ones(1))
            say(group.rank, group.local_rank, group.world_size, group.is_main, group.device, group.attempt)
            with adjourn.process_group() as inner:
                inner.on_close(lambda: say("inner hook"))
            assert dist.is_initialized()
        group.close()
        assert not dist.is_initialized()

        with adjourn.process_group("gloo"):
            dist.destroy_process_group()  # as a framework may

        for arguments, expected in [
            (dict(close_timeout=0), "positive number"), (dict(backen="gloo"), "backen"),
            (dict(rank=2, world_size=2), "outside a world"), (dict(world_size=2), "RANK is not set"),
            (dict(rank=0, world_size=2), "MASTER_ADDR"), (dict(backend="nonesuch"), "nonesuch"),
            (dict(timeout=5), "timedelta"),
        ]:
            try:
                adjourn.process_group(**arguments)
            except Exception as error:
                assert expected in str(error).lower() + str(error), error
            else:
                raise AssertionError(arguments)
        adjourn.process_group().close()
        """
    ).ends(0).says("0 0 1 True cpu 0", "inner hook").never_says("never closed")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
def test_init_works_again_after_anything_and_leaks_nothing(both):
    both(
        """
        import psutil
        from torch.distributed.device_mesh import init_device_mesh

        def cycle(fault):
            try:
                with adjourn.process_group("nonesuch" if fault == "init" and rank else "gloo"):
                    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
                    dist.all_reduce(torch.ones(1), group=mesh.get_group("a"))
                    del mesh
                    if fault == "step" and rank == 1:
                        raise ValueError("bad batch")
                    dist.barrier()
            except Exception:
                assert fault
            else:
                assert not fault
            assert not dist.is_initialized()

        def usage():
            cycle(None)
            time.sleep(0.2)  # a thread is counted until the kernel has removed it
            me = psutil.Process()
            handlers = [signal.getsignal(number) for number in (2, 10, 15, 23)]
            return me.num_fds(), me.num_threads(), sys.excepthook, handlers

        before = usage()
        for fault in [None, "step", "init"] * 5:
            cycle(fault)
        after = usage()
        assert after == before, (before, after)
        """
    ).ends(0)


def test_peers_get_peer_failed_wherever_they_are(launcher):
    job = launcher(
        """
        try:
            with adjourn.process_group() as group:
                group.on_close(lambda: say(rank, "first hook"))
                group.on_close(lambda: 1 / (rank != 2))
                try:
                    dist.barrier()
                    if rank == 1:
                        time.sleep(0.5)
                        raise ValueError("bad batch")
                    if rank == 0:
                        dist.all_reduce(torch.ones(1))
                    if rank == 2:
                        time.sleep(600)
                finally:
                    time.sleep(0.1 * (rank != 3))
                    say(rank, "finally")
        except adjourn.PeerFailed as error:
            say(rank, error.cause.kind, error.cause.ranks, error.cause.location)
            raise
        """,
        ranks=4,
    )
    job.ends(1).says("failed at train.py:10", "ZeroDivisionError", "rank 3 had finished")
    job.says("rank 0 was stopped in all_reduce at train.py:12", "rank 2 was stopped at train.py:14")
    job.says(*(f"{rank} {word}" for rank in range(4) for word in ("finally", "first hook")))
    job.says(*(f"{rank} exception (1,) train.py:10" for rank in (0, 2, 3)))
    assert job.output.count("ValueError: bad batch") == 1


def test_the_rank_that_serves_the_store_waits_for_the_rest(run):
    jobs = run.by_hand(
        """
        for phase in range(2):
            with adjourn.process_group(close_timeout=1):
                if rank == 1:
                    time.sleep(1.5)  # longer than the deadline, which must not have begun
                    dist.distributed_c10d._get_default_store().set("late", "write")
        """
    )
    for job in jobs:
        assert job.ends(0).output == ""


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_noticed_without_a_launcher(run, victim):
    jobs = run.by_hand(
        f"""
        try:
            with adjourn.process_group():
                dist.barrier()
                if rank == {victim}:
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.all_reduce(torch.ones(1))
        except adjourn.PeerFailed as error:
            say("kind", error.cause.kind)
        """
    )
    jobs[victim].ends(-9)
    jobs[1 - victim].ends(0).says("kind lost")


@pytest.mark.slow
def test_a_frozen_store_does_not_hold_up_a_failure(run):
    server, client = run.by_hand(
        """
        with adjourn.process_group(close_timeout=2):
            dist.barrier()
            say("READY")
            while rank == 0 or not os.path.exists("frozen"):
                time.sleep(0.01)
            raise ValueError("bad batch")
        """
    )
    client.wait_for("READY")
    server.send(signal.SIGSTOP)
    (run.folder / "frozen").touch()
    client.ends(1).says("bad batch")
    server.send(signal.SIGKILL).ends(-9)


@pytest.mark.ci_runs(1)
@pytest.mark.slow
def test_a_borrowed_group_stays_alive(both):
    both(
        """
        dist.init_process_group("gloo")
        older = dist.new_group()
        with adjourn.process_group() as group:
            newer = dist.new_group()
            assert group.world_size == 2
        try:
            dist.get_process_group_ranks(newer)
        except (KeyError, ValueError):
            say("newer is gone")
        try:
            with adjourn.process_group():
                if rank == 1:
                    raise ValueError("bad batch")
                time.sleep(600)
        except (ValueError, adjourn.PeerFailed):
            pass
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.all_reduce(total, group=older)
        say("total", total.item())
        try:
            with adjourn.process_group():
                if rank == 1:
                    raise ValueError("bad batch")
                dist.barrier()
        except (ValueError, adjourn.PeerFailed):
            assert dist.is_initialized()
        dist.destroy_process_group()
        """
    ).ends(0).says("newer is gone", "total 4.0")


def test_a_framework_that_destroys_first_does_not_move_the_blame(launcher):
    job = launcher(
        """
        with adjourn.process_group():
            try:
                dist.barrier()
                if rank == 1:
                    raise ValueError("bad batch")
                dist.all_reduce(torch.ones(1))
            finally:
                dist.destroy_process_group()
                time.sleep(3 * rank)
        """
    )
    job.ends(1).says("rank 1 (host", "failed at train.py:6").never_says("Connection closed")


@pytest.mark.slow
def test_without_adjourn_a_destroy_in_finally_fails_the_peer_first(run):
    failing, waiting = run.by_hand(
        """
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 0:
            time.sleep(1)
            sys.exit(dist.destroy_process_group())
        dist.all_reduce(torch.ones(1))
        """
    )
    failing.ends(0)
    waiting.ends(1).says("Connection closed")


@pytest.mark.slow
def test_a_block_is_entered_whole_however_it_is_opened(run):
    run.adjourn(
        """
        import contextlib
        for turn in range(30):
            options = {"backend": "gloo"}
            try:
                with contextlib.ExitStack() as stack:
                    if turn % 2:
                        stack.enter_context(adjourn.process_group(**options))
                        time.sleep(600) if rank else int("x")
                    with adjourn.process_group(**options):
                        time.sleep(600) if rank else int("x")
            except (ValueError, adjourn.PeerFailed):
                assert not dist.is_initialized()
        """
    ).ends(0)


@pytest.mark.slow
def test_ranks_blocked_in_new_group_are_woken(launcher):
    job = launcher(
        """
        try:
            with adjourn.process_group():
                if rank == 1:
                    time.sleep(0.3)
                    raise ValueError("bad batch")
                dist.new_group()
        except (ValueError, adjourn.PeerFailed) as error:
            say(rank, type(error).__name__)
        with adjourn.process_group():
            dist.barrier()
        """,
        ranks=3,
    )
    job.ends(0).says("0 PeerFailed", "1 ValueError", "2 PeerFailed")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_hooks_run_after_a_signal(launcher, number):
    job = launcher(
        """
        with adjourn.process_group() as group:
            group.on_close(lambda: say("hook", rank))
            dist.barrier()
            say("READY")
            if rank == 0:
                dist.recv(torch.ones(1), 1)
            time.sleep(600)
        """
    )
    job.wait_for("READY", 2).send(number).ends(None).says("hook 0", "hook 1")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_a_rank_that_is_blocked(run, number):
    blocked, other = run.by_hand(
        """
        with adjourn.process_group() as group:
            group.on_close(lambda: say("hook"))
            dist.barrier()
            if rank == 0:
                dist.recv(torch.ones(1), 1)
            time.sleep(0.3)
            say("READY")
            time.sleep(600)
        """
    )
    other.wait_for("READY")
    blocked.send(number).ends(-2 if number == signal.SIGINT else 143).says("hook", number.name)
    other.ends(1).says("hook")


@pytest.mark.slow
def test_a_forked_child_is_no_part_of_the_group(run):
    run.torchrun(
        """
        import multiprocessing
        with adjourn.process_group():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            time.sleep(0.3)
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            time.sleep(1)
            dist.barrier()
        """
    ).ends(0)


@pytest.mark.slow
def test_stale_keys_do_not_stop_torchruns_restart(run):
    run.torchrun(
        """
        time.sleep(rank == 0)
        with adjourn.process_group() as group:
            dist.barrier()
            if group.attempt == 0 and rank == 1:
                os._exit(1)
            dist.barrier()
            say("finished on", group.attempt)
        """,
        "--max-restarts=1",
    ).ends(0).says("finished on 1")


@pytest.mark.slow
def test_a_store_or_a_file_of_the_callers(run):
    jobs = run.by_hand(
        """
        store = dist.FileStore("keys", 2)
        for arguments in [dict(store=store)] * 2 + [dict(init_method=f"file://{os.getcwd()}/meet")]:
            with adjourn.process_group("gloo", rank=rank, world_size=2, **arguments):
                dist.barrier()
        """
    )
    for job in jobs:
        job.ends(0)


def test_a_call_after_close_says_where_it_was_closed(run):
    job = run.adjourn(
        """
        dist.init_process_group("gloo")
        dist.destroy_process_group()
        dist.barrier()
        """
    )
    job.ends(1).says("failed at train.py:4", "destroyed at train.py:3")
