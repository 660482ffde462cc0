"""`should_stop()` and `uninterrupted()`."""

import signal

import pytest

LOOP = """
    import random
    {before}
    with adjourn.process_group() as group:
        for step in range(10**6):
            time.sleep(random.random() * 0.002 * rank)
            if step % 7 == 0:
                dist.all_reduce(torch.ones(1))
            if group.should_stop():
                with group.uninterrupted():
                    dist.barrier()
                    say("saved at", step)
                break
            if step == 20:
                say("READY", rank, os.getpid())
"""


def saved_steps(job):
    return [line for line in job.lines if line.startswith("saved at")]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_all_ranks_stop_at_one_step(run, number, target):
    job = run.adjourn(LOOP.format(before=""), "--max-restarts=2", ranks=3).wait_for("READY", 3)
    pid = job.process.pid if target == "launcher" else int(job.lines[0].split()[2])
    next(process for process in job.processes() if process.pid == pid).send_signal(number)
    job.ends(143).never_says("restarting")
    assert len(saved_steps(job)) == 3 and len(set(saved_steps(job))) == 1
    assert job.report["outcome"] == "interrupted"


@pytest.mark.slow
def test_under_torchrun_with_a_handler_of_the_users(run):
    before = "signal.signal(signal.SIGTERM, lambda *_: say('own handler'))"
    job = run.torchrun(LOOP.format(before=before), ranks=3).wait_for("READY", 3)
    job.send(signal.SIGTERM).ends(None)
    assert job.lines.count("own handler") == len(saved_steps(job)) == 3
    assert len(set(saved_steps(job))) == 1


def test_polling_costs_no_store_request(run):
    server, client = run.by_hand(
        """
        with adjourn.process_group() as group:
            dist.barrier()
            say("READY")
            while not os.path.exists("frozen"):
                time.sleep(0.01)
            assert not any(group.should_stop() for _ in range(10_000))
            say("polled")
        """
    )
    client.wait_for("READY")
    server.send(signal.SIGSTOP)
    (run.folder / "frozen").touch()
    client.wait_for("polled")
    server.send(signal.SIGCONT).ends(0)
    client.ends(0)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_waits_for_the_block(run, number, status):
    job = run.adjourn(
        """
        with adjourn.process_group(close_timeout=1) as group:
            group.on_close(lambda: say("hook", rank))
            with group.uninterrupted():
                say("READY")
                time.sleep(3)
                dist.barrier()
                say("whole", rank)
            say("went on")
        """,
        "--shutdown-timeout=1",
    )
    job.wait_for("READY", 2).send(number).ends(status)
    job.says("whole 0", "whole 1", "hook 0", "hook 1").never_says("went on")


@pytest.mark.slow
def test_a_peers_failure_waits_for_the_block_and_then_no_block_starts(launcher):
    launcher(
        """
        with adjourn.process_group(close_timeout=1) as group:
            if rank == 1:
                dist.barrier()
                raise ValueError("bad batch")
            try:
                with group.uninterrupted():
                    dist.barrier()
                    time.sleep(3)
                    say("whole")
                say("went on")
            finally:
                with group.uninterrupted():
                    say("spoiled")
        """
    ).ends(1).says("whole", "bad batch").never_says("went on", "spoiled")


@pytest.mark.slow
def test_the_hold_has_a_bound(run):
    run.adjourn(
        """
        with adjourn.process_group() as group:
            if rank == 1:
                dist.barrier()
                raise ValueError("bad batch")
            try:
                with group.uninterrupted(timeout=1):
                    dist.barrier()
                    time.sleep(600)
            except adjourn.PeerFailed:
                say("cut off")
        """
    ).ends(1).says("cut off")


@pytest.mark.slow
def test_the_hold_has_a_bound_for_a_signal_that_the_script_handles(run):
    run.adjourn(
        """
        def handler(*_):
            say("handler")
            raise TimeoutError
        signal.signal(signal.SIGUSR1, handler)
        with adjourn.process_group() as group:
            try:
                with group.uninterrupted(timeout=1):
                    signal.raise_signal(signal.SIGUSR1)
                    say("held")
                    time.sleep(600)
            except TimeoutError:
                say("cut off")
        """,
        ranks=1,
    ).ends(0).says("held\nhandler\ncut off\n")


@pytest.mark.slow
def test_with_no_signal_and_no_failure_a_hold_changes_nothing(run):
    run.adjourn(
        """
        with adjourn.process_group() as group:
            try:
                with group.uninterrupted():
                    say("whole")
                say("went on")
            finally:
                with group.uninterrupted():
                    say("spoiled")
        """,
        ranks=1,
    ).ends(0).says("whole\nwent on\nspoiled\n")
