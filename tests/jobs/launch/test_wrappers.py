"""Ranks behind other programs, and programs that start ranks of their own."""

import signal
import sys

import pytest
from harness import free_port

DEADLOCK = """
    dist.init_process_group('gloo')
    dist.barrier() if rank else dist.all_reduce(torch.ones(1))
"""
FAILS_ONCE = """
    dist.init_process_group('gloo'); dist.barrier()
    if rank and not os.path.exists('failed'): open('failed', 'w').close(); {}
    dist.barrier(); say('trained')
"""
RAISES = FAILS_ONCE.format("raise ValueError('bad batch')")


def behind(run, line, source, *flags, **options):
    run.write(source)
    run.write(line, "run.sh", prelude="")
    return run.launch(*flags, "--no-python", "sh", "run.sh", **options)


@pytest.mark.slow
def test_an_exception_is_named_once_and_the_job_restarts(run):
    job = behind(run, "set -e; python train.py; echo after", RAISES, "--max-restarts=1").ends(0)
    assert (job.cause["ranks"], job.cause["location"]) == ([1], "train.py:3")
    assert [job.output.count(text) for text in ("Traceback", "trained", "after")] == [1, 2, 2]


@pytest.mark.slow
def test_a_wrapper_may_get_over_a_failure(run):
    job = behind(run, "python train.py || python train.py", RAISES).ends(0).says("bad batch")
    assert job.output.count("trained") == 2


@pytest.mark.slow
def test_programs_in_turn_are_each_watched(run):
    run.write("dist.init_process_group('gloo'); dist.barrier()", "first.py")
    job = behind(run, "python first.py; python train.py; echo after", DEADLOCK).ends(1)
    job.says("rank 1: barrier at train.py:3")


@pytest.mark.slow
def test_a_crash_has_its_signal_and_its_line(run):
    source = FAILS_ONCE.format("__import__('ctypes').string_at(0)")
    job = behind(run, "python train.py; exit $?", source).ends(139)
    job.says("was killed by SIGSEGV at train.py:3")


@pytest.mark.slow
def test_an_exit_in_a_handler(run):
    source = """
        dist.init_process_group('gloo')
        try: 1 / (1 - rank)
        except Exception: sys.exit(1)
        dist.barrier()
    """
    job = behind(run, "python train.py; exit $?", source).ends(1)
    assert job.cause["ranks"] == [1] and "ZeroDivisionError" in job.cause["message"]


@pytest.mark.slow
def test_an_exit_that_the_program_catches_is_no_failure(run):
    source = """
        dist.init_process_group('gloo')
        try: sys.exit(rank)
        except SystemExit: dist.barrier()
    """
    behind(run, "python train.py; exit $?", source).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_ctrl_c_runs_the_programs_clean_up(run):
    source = """
        dist.init_process_group('gloo')
        try: say('READY'); dist.barrier() if rank else time.sleep(600)
        finally: say('saved')
    """
    job = behind(run, "python train.py; echo after", source).wait_for("READY", 2)
    job.send(signal.SIGINT).ends(130).never_says("had to be killed")
    assert job.output.count("saved") == 2


@pytest.mark.slow
def test_a_wrappers_trap_gets_the_signal_too(run):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(say('saved')))
        dist.init_process_group('gloo'); say('READY'); time.sleep(600)
    """
    line = "trap 'echo trapped' TERM; python train.py & wait; wait"
    job = behind(run, line, source).wait_for("READY", 2).send(signal.SIGTERM).ends(143)
    assert [job.output.count(text) for text in ("saved", "trapped")] == [2, 2]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("opening", ["dist.init_process_group", "adjourn.process_group"])
def test_a_wrapper_that_is_itself_python(run, opening):
    run.write(DEADLOCK.replace("dist.init_process_group", opening))
    wrapper = "import subprocess, sys; subprocess.run([sys.executable, 'train.py'], check=True)"
    job = run.launch(run.write(wrapper, "wrapper.py", prelude="")).ends(1)
    job.says("rank 1: barrier at train.py:3").never_says("had to be killed")


@pytest.mark.slow
def test_a_child_with_a_group_of_its_own_does_not_take_the_ranks_place(run):
    child = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); 1 / 0"
    run.write(child, "child.py")
    source = """
        import subprocess
        dist.init_process_group('gloo')
        if rank == 0: assert subprocess.run([sys.executable, 'child.py']).returncode == 1
        dist.barrier()
    """
    run.adjourn(source).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_ranks_without_adjourn_are_said_once_not_to_be_watched(run):
    source = "dist.init_process_group('gloo'); dist.barrier()"
    job = behind(run, "TORCH_DEVICE_BACKEND_AUTOLOAD=0 python train.py", source).ends(0)
    assert job.says("these ranks are not watched").output.count("adjourn:") == 1


@pytest.mark.slow
def test_a_wrong_world_size_is_explained(run):
    source = "dist.init_process_group('gloo', rank=rank, world_size=3)"
    job = behind(run, "python train.py; exit $?", source, "--hang-timeout=3").ends(1)
    job.says("world_size=3 to init, but 2 ranks were started").never_says("not watched")


@pytest.mark.slow
def test_gevent_turns_the_guard_off(run):
    source = "dist.init_process_group('gloo'); dist.barrier()"
    job = behind(run, "python -m gevent.monkey train.py; exit $?", source).ends(0)
    assert job.says("the guard is off").output.count("adjourn:") == 1


def test_a_program_without_a_group_gets_no_note(run):
    run.launch("--no-python", "true").ends(0).never_says("not watched")


SPAWNS = """
    def work(number):
        dist.init_process_group('gloo', {}, rank=number, world_size=2); dist.barrier()
        if number and not os.path.exists('failed'): open('failed', 'w').close(); 1 / 0
        dist.barrier(); say('trained')
    if __name__ == '__main__':
        torch.multiprocessing.start_processes(work, nprocs=2, start_method={!r})
"""


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "method"),
    [("None", "spawn"), ("'tcp://127.0.0.1:' + os.environ['PORT']", "fork")],
    ids=["the launcher's address", "its own address"],
)
def test_a_script_that_starts_its_own_ranks_gets_restarts(fresh, address, method):
    source, env = SPAWNS.format(address, method), {"PORT": str(free_port())}
    job = fresh.adjourn(source, "--max-restarts=1", ranks=1, env=env).ends(0)
    assert [job.output.count(text) for text in ("trained", "ranks of its own")] == [2, 1]
    assert job.output.count("not watched") == 1


@pytest.mark.slow
def test_importing_torch_outside_a_job_imports_nothing_of_adjourn(run):
    code = "import sys, torch; print('adjourn' in sys.modules)"
    run.start(sys.executable, "-c", code).ends(0).says("False")
