"""`spawn()` and the pytest marker."""

import re
import signal
import sys

import pytest


def test_results_failures_and_a_warm_second_call(run):
    job = run.python(
        """
        import psutil, threading, traceback
        torch.ones(1 << 20).sum()  # the parent has used torch's thread pool
        class Answer:
            def __init__(self, value): self.value = value
        def add(rank, base):
            print("hello from", rank, os.environ.get("GREETING"))
            total = torch.tensor([base + rank])
            dist.all_reduce(total)
            return Answer(total), os.getppid()
        def fails(rank):
            dist.barrier(); assert rank != 1, "bad batch"
            dist.barrier()
        def hangs(rank):
            dist.barrier() if rank else dist.all_reduce(torch.ones(1))
        def caught(function, *args):
            try:
                adjourn.spawn(function, 3, args)
            except Exception as error:
                say(type(error).__name__, "".join(traceback.format_exception(error)))
                return error
        first = adjourn.spawn(add, 3, (10,))
        assert [(type(answer), answer.value.item()) for answer, _ in first] == [(Answer, 33)] * 3
        assert type(caught(fails)) is AssertionError
        assert caught(hangs).cause.ranks == (0,)
        assert caught(lambda rank: rank or os._exit(5)).cause.status == 5
        assert "cannot be sent" in str(caught(add, threading.Lock()))
        assert "the result cannot be sent" in str(caught(lambda rank: threading.Lock()))
        os.environ["GREETING"] = "changed"
        assert adjourn.spawn(add, nprocs=2, args=[0])[0][1] == first[0][1], "the same fork server"
        """
    )
    job.ends(0).says(
        "hello from 2 None", "hello from 1 changed", "rank 1 (host", "failed at train.py:12"
    )
    job.says("ranks 1-2: barrier at train.py:15").never_says("adjourn: ")
    # Rank 1 may leave the first barrier, and fail, while one of the others is still in it.
    assert re.search(
        r"ranks 0, 2 were stopped|rank 0 was stopped.*\n +rank 2 was stopped", job.output
    )


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_after_an_interrupt(run, number):
    job = run.python(
        """
        import psutil, subprocess
        def work(rank):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            try:
                print("READY")
                time.sleep(600)
            finally:
                print("finally", rank)
        try:
            adjourn.spawn(work, 2)
        except KeyboardInterrupt:
            say("children:", psutil.Process().children(recursive=True))
        """
    )
    job.wait_for("READY", 2).send(number)
    if number == signal.SIGINT:
        job.ends(0).says("children: []", "finally 0", "finally 1")
    else:
        job.ends(-9)


@pytest.mark.slow
def test_from_a_jupyter_kernel(run):
    pytest.importorskip("ipykernel")
    source = """
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)
        for cell in [
            "import adjourn\\ndef work(rank, fails):\\n    print('hello from', rank)\\n    assert not (fails and rank), 'in a cell'\\n    return rank * 2",
            "print(adjourn.spawn(work, 2, (False,)))",
            "adjourn.spawn(work, 2, (True,))",
            "with adjourn.process_group() as group: print('alone', group.world_size)",
        ]:
            client.execute_interactive(cell, timeout=60)
        client.stop_channels()
        manager.shutdown_kernel()
    """
    env = {"IPYTHONDIR": str(run.folder), "JUPYTER_RUNTIME_DIR": "."}
    job = run.start(sys.executable, run.write(source, prelude=""), env=env)
    job.ends(0).says(
        "hello from 1", "[0, 2]", "assert not (fails and rank), 'in a cell'", "alone 1"
    )


MARKED = """
    import os, pytest, unittest, warnings, torch, torch.distributed as dist
    touched = []

    @pytest.mark.ranks(3)
    @pytest.mark.parametrize("value", [1, 2])
    def test_sum(value, tmp_path):
        assert not touched and dist.get_world_size() == 3
        touched.append(1)
        (tmp_path / str(dist.get_rank())).touch()
        total = torch.tensor(value)
        dist.all_reduce(total)
        assert total == 3 * value and len(os.listdir(tmp_path)) == 3

    @pytest.mark.ranks(2)
    def test_fails():
        print("printed by", dist.get_rank())
        dist.barrier()
        assert [0, dist.get_rank()] == [0, 0]
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_hangs():
        dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))

    @pytest.mark.ranks(2)
    def test_skips():
        if dist.get_rank():
            pytest.skip("not today")
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_does_not_raise():
        with pytest.raises(KeyError):
            pass

    @pytest.mark.ranks(2, backend="gloo")
    class TestInClass:
        def setup_method(self):
            self.size = 2
        def test_method(self):
            assert dist.get_world_size() == self.size

    @pytest.mark.ranks(2)
    class Case(unittest.TestCase):
        def setUp(self):
            self.size = dist.get_world_size()
        def test_passes(self):
            self.assertEqual(self.size, 2)
        @unittest.expectedFailure
        def test_fails_on_one_rank(self):
            self.assertEqual(dist.get_rank(), 0)
        def test_skips(self):
            self.skipTest("nor tomorrow")

    class Careful(UserWarning):
        pass

    @pytest.mark.ranks(2)
    @pytest.mark.filterwarnings("error::test_marked.Careful")
    def test_warns():
        warnings.warn("mind the step", Careful)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], pytest.param(["-n2"], marks=pytest.mark.extra)])
def test_the_marker(run, flags):
    name = run.write(MARKED, "test_marked.py", prelude="")
    job = run.start(
        sys.executable, "-m", "pytest", "-rs", "--strict-markers", "--basetemp=temp", *flags, name
    )
    job.ends(1).says("4 failed, 4 passed, 2 skipped, 1 xfailed", "not today", "nor tomorrow")
    job.says("printed by 1", "DID NOT RAISE", "Careful: mind the step")
    job.says("rank 1 (host", "failed at test_marked.py:18", "At index 1 diff: 1 != 0")
    job.says("rank 1: barrier at test_marked.py:23")


def test_the_plugin_imports_no_torch(run):
    name = run.write(
        "import sys\ndef test_plain(): assert 'torch' not in sys.modules",
        "test_plain.py",
        prelude="",
    )
    run.start(sys.executable, "-m", "pytest", name).ends(0).says("adjourn")
