"""Deadlocks end at once, on proof. Waits that may yet end are left alone."""

import signal

import pytest

DDP = "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
def test_the_library_diagnoses_each_kind(both):
    job = both(
        f"""
        def operations():
            dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))
        def handles():
            work = dist.broadcast(torch.ones(1), 0, async_op=True) if rank == 1 else dist.barrier(async_op=True)
            work.wait()
        def left():
            if rank: dist.barrier()
        def destroyed():
            group = dist.new_group()
            dist.destroy_process_group(group) if rank == 1 else dist.barrier(group)
            time.sleep(600)
        def circle():
            pairs = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]
            dist.all_reduce(torch.ones(1), group=pairs[rank])
        def uneven():
            {DDP}
            for step in range(3 + (rank == 0)):
                model(torch.ones(4)).sum().backward()
            dist.barrier()
        for mistake in operations, handles, left, destroyed, circle, uneven:
            try:
                with adjourn.process_group():
                    mistake()
            except adjourn.PeerFailed as error:
                say(mistake.__name__, error.cause.kind, error.cause.ranks)
        """,
        ranks=3,
    ).ends(0)
    for line in [
        "operations mismatch (2,)",
        "handles mismatch (1,)",
        "left left (0,)",
        "destroyed left (1,)",
        "circle mismatch (0, 1, 2)",
        "uneven mismatch (0,)",
    ]:
        assert job.lines.count(line) == 3, job.output
    job.says("ranks 0-1: all_reduce at train.py:3", "rank 2: barrier at train.py:3", "in a circle")
    job.says("rank 0: backward at train.py:19, waiting for all_reduce", "uneven inputs")


def test_different_shapes(run):
    job = run.adjourn(
        """
        dist.init_process_group("gloo")
        if rank == 2:
            time.sleep(600)  # with all present, gloo itself would abort on the size
        dist.broadcast(torch.ones(2 + rank), 2)
        """,
        ranks=3,
    )
    job.ends(1).says("different tensors", "with float[2]", "with float[3]")


SLOW = {
    "asynchronous in different orders": """
        groups = [dist.new_group(), dist.new_group()]
        first = dist.all_reduce(torch.ones(1), group=groups[rank % 2], async_op=True)
        time.sleep(SLOW * (rank == 0))
        second = dist.all_reduce(torch.ones(1), group=groups[1 - rank % 2], async_op=True)
        first.wait(); second.wait()
    """,
    "a pipeline": """
        time.sleep(SLOW) if rank == 0 else dist.recv(torch.ones(1), rank - 1)
        if rank < 2: dist.send(torch.ones(1), rank + 1)
    """,
    "a receive beside a pending collective": """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
            dist.irecv(torch.ones(1), 2).wait()
            dist.barrier(groups[1]); work.wait()
        elif rank == 1:
            dist.barrier(groups[1]); dist.all_reduce(torch.ones(1), group=groups[0])
        else:
            time.sleep(SLOW); dist.send(torch.ones(1), 0)
    """,
    "a thread that breaks the circle": """
        import threading
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        if rank == 0:
            late = threading.Timer(SLOW, dist.barrier, [groups[1]]); late.start()
            dist.barrier(groups[0]); late.join()
        elif rank == 1:
            dist.barrier(groups[1]); dist.barrier(groups[0])
    """,
    "Join": f"""
        from torch.distributed.algorithms.join import Join
        {DDP}
        with Join([model]):
            for step in range(2 + rank):
                time.sleep(SLOW * (step == 3))
                model(torch.ones(4)).sum().backward()
    """,
    "a barrier inside a handled error": """
        try:
            1 / rank
            time.sleep(SLOW); dist.barrier()
        except ZeroDivisionError:
            dist.barrier()
    """,
    "a group made late": """
        time.sleep(SLOW * (rank == 0))
        dist.new_group([0, 1]); dist.new_group([1, 2])
    """,
}


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_slow_is_not_stuck(run, name):
    start = '\n        SLOW = 3.5; dist.init_process_group("gloo")'
    job = run.adjourn(start + SLOW[name] + "    dist.barrier()", ranks=3)
    assert job.ends(0).output == ""


WAIT_FOR_RANK_0 = """
        from adjourn._model import timeouts; timeouts.NOTICE_SECONDS = 1.5
        with adjourn.process_group():
            while rank == 0 and not os.path.exists("go"):
                time.sleep(0.01)
            dist.barrier()
"""


def ends_after_notices_that_get_rarer(run, job):
    job.wait_for("no failure yet", 2)
    (run.folder / "go").touch()
    waits = [int(line.split()[5]) for line in job.ends(0).lines if "no failure yet" in line]
    assert waits[1] >= 2 * waits[0]


@pytest.mark.slow
def test_a_long_wait_is_told_ever_more_rarely(run, launcher):
    job = launcher(WAIT_FOR_RANK_0, ranks=3)
    ends_after_notices_that_get_rarer(run, job)
    job.says("for rank 0", "ranks 1-2: barrier at train.py:6", "rank 0: running at train.py:")


@pytest.mark.slow
def test_a_long_wait_is_told_once_if_two_ranks_ask_about_it(run):
    in_turn = """
        from adjourn._group.watchdog import Watchdog
        start = Watchdog._start_probe
        def start_in_turn(self, function):  # rank 2 reads rank 1's probe, then sends its own
            if function == self._report_long_wait and not os.path.exists(f"due{rank}"):
                seen = self._followed.cursor
                open(f"due{rank}", "w").close()
                while not os.path.exists("due2") or rank == 2 and self._followed.cursor == seen:
                    time.sleep(0.01)
            start(self, function)
        Watchdog._start_probe = start_in_turn
    """
    ends_after_notices_that_get_rarer(run, run.adjourn(in_turn + WAIT_FOR_RANK_0, ranks=3))


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "stall",
    [
        pytest.param("time.sleep(600)", marks=pytest.mark.extra),
        pytest.param("exec('while True: pass')", marks=pytest.mark.extra),
        "import ctypes; ctypes.PyDLL(None).sleep(600)",
        "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)",
    ],
)
def test_a_hang_timeout_names_the_absent_rank_and_restarts(run, stall):
    job = run.adjourn(
        f"""
        def load_batch():
            {stall}
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            load_batch()
        dist.barrier()
        """,
        "--hang-timeout=3",
        "--max-restarts=1",
        ranks=3,
    )
    job.ends(0).says(
        "rank 1's stack", "train.py:3 in load_batch", "ranks 0, 2: barrier at train.py:8"
    )
    assert (job.cause["kind"], job.cause["ranks"]) == ("stall", [1])


@pytest.mark.slow
def test_a_hang_timeout_counts_one_wait_and_not_a_loop(run):
    run.torchrun(
        """
        try:
            with adjourn.process_group(hang_timeout=2):
                for step in range(12):
                    time.sleep(0.3 * rank)
                    dist.barrier()
                say("looped")
                time.sleep(600) if rank else dist.recv(torch.ones(1), 1)
        except adjourn.PeerFailed as error:
            say(error.cause.kind, error.cause.ranks, error.cause.location)
        """
    ).ends(0).says("looped", "stall (1,) train.py:8")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_shows_a_hang_that_has_no_proof(run, number, status):
    job = run.adjourn(
        """
        import threading
        dist.init_process_group("gloo")
        threading.Thread(target=lambda: (time.sleep(2), say("READY"), time.sleep(600)), daemon=True).start()
        try:
            dist.recv(torch.ones(1), 1 - rank)
        finally:
            say("finally", rank)
        """,
        "--shutdown-timeout=600",
    )
    job.wait_for("READY", 2).send(number).ends(status)
    job.says("rank 0: recv from rank 1 at train.py:6", "finally 0", "finally 1")


@pytest.mark.slow
def test_an_error_in_the_diagnosis_never_ends_the_job(run):
    run.adjourn(
        """
        from adjourn._model import deadlock
        deadlock.diagnose = lambda snapshots: say("asked") / 0
        dist.init_process_group("gloo")
        time.sleep(3 * rank)
        dist.barrier()
        """
    ).ends(0).says("asked")


@pytest.mark.slow
def test_a_torch_without_the_recorder_gives_one_warning_and_runs(run):
    job = run.adjourn(
        """
        del torch._C._distributed_c10d._dump_fr_trace
        for phase in range(2):
            with adjourn.process_group():
                time.sleep(1.5 * rank)
                dist.barrier()
        """
    )
    assert len(job.ends(0).says("deadlocks go undiagnosed").lines) == 1


@pytest.mark.slow
def test_a_torch_without_other_private_parts_warns_once_of_each_and_retries(run):
    job = run.adjourn(
        """
        from adjourn._torch import world
        class Renamed:  # torch itself still finds them
            def __getattr__(self, name):
                if name in ("_world", "_abort_process_group", "_new_process_group_helper"):
                    raise AttributeError(name)
                return getattr(dist.distributed_c10d, name)
        world.c10d = Renamed()
        for attempt in adjourn.attempts(3):
            with attempt as group:
                dist.barrier()
                assert rank == 0 or group.attempt == 2, "bad batch"
                dist.barrier()
        say("finished on", group.attempt)
        """
    )
    assert job.ends(0).says("finished on 2").output.count("warning: this torch's") == 3
