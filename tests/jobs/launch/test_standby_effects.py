"""A standby changes nothing that the job can see, and is not used with a stale view of its files."""

import signal

import pytest
from harness import until
from standby_jobs import TAIL, fail, paused_at, pids, start

# The first attempt runs this again and again, as a job that saves checkpoints would.
SAVING = """
step = 0
while ATTEMPT == "0" and not os.path.exists("fail"):
    step += 1
    {save}
    time.sleep(0.1)
if ATTEMPT == "0":
    os.write(1, f"the newest is {{step}}\\n".encode())
    os.kill(os.getpid(), 9)
"""


def resumed_from_the_newest(job):
    newest = next(line for line in job.lines if line.startswith("the newest is")).split()[-1]
    return f"resuming from {newest}" in job.lines


def test_an_installed_library_does_not_truncate_a_healthy_jobs_log(fresh):
    library = """
        import logging
        logging.basicConfig(filename=f"rank{os.environ['RANK']}.log", filemode="w", level="INFO")
        import slow
    """
    fresh.write("import time; time.sleep(1)", "site-packages/slow.py", "")
    job = start(fresh, "import library\nlibrary.logging.info(ATTEMPT)", library=library, ranks=2)
    job.wait_for("standbys pause at train.py:2, where library writes to rank")
    standbys = fresh.ready_standbys(job, 2)
    assert (fresh.folder / "rank0.log").read_text() == "INFO:root:0\n"
    assert fail(fresh, job) == pids(standbys)
    assert (fresh.folder / "rank0.log").read_text() == "INFO:root:1\n"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("call", ["pass", "adjourn.standby()"])
def test_one_rank_wins_the_lock_again_after_a_restart(fresh, call):
    library = """
        import fcntl
        lock, IS_WRITER = open("writer.lock", "a"), True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            IS_WRITER = False
    """
    source = f"""
        import adjourn, library
        {call}
        say("attempt", ATTEMPT, "writes" if library.IS_WRITER else "reads")
        open(f"chosen-{{ATTEMPT}}-{{os.environ['RANK']}}", "w").close()
        while not all(os.path.exists(f"chosen-{{ATTEMPT}}-{{n}}") for n in "01"): time.sleep(0.02)
    """
    job = start(fresh, source, library=library, ranks=2)
    standbys = fresh.ready_standbys(job, 2)
    assert fail(fresh, job) == pids(standbys)
    assert job.lines.count("attempt 1 writes") == job.lines.count("attempt 1 reads") == 1


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("when", ["at its turn", "after several changes"])
def test_an_installed_library_finds_the_newest_checkpoint(fresh, when):
    (fresh.folder / "saved").mkdir()
    library = (
        "import glob; RESUME = max((int(name[6:]) for name in glob.glob('saved/*')), default=0)"
    )
    source = "import library\nsay('resuming from', library.RESUME)\n"
    if when == "at its turn":
        job = start(fresh, source, library=library)
        standbys = fresh.ready_standbys(job, 1)
        standbys[0].process.send(signal.SIGSTOP)  # so that it cannot look before its turn
        (fresh.folder / "saved" / "7").touch()
        assert fail(fresh, job).isdisjoint(pids(standbys))
        job.says("resuming from 7")
    else:
        source += SAVING.format(save="open(f'saved/{step}', 'w').close()")
        job = start(fresh, source, library=library)
        standbys = paused_at(fresh, job, "train.py:2")
        assert fail(fresh, job) == pids(standbys) and resumed_from_the_newest(job)


def test_above_the_call_a_checkpoint_costs_time_and_the_metrics_stay_whole(fresh):
    source = """
        import adjourn, pathlib
        done = pathlib.Path("last").read_text() if os.path.exists("last") else 0
        metrics = open("metrics.csv", "w", buffering=1)
        adjourn.standby()
        say("resuming from", done)
    """
    save = "metrics.write(f'{step}\\n'); pathlib.Path('last').write_text(str(step))"
    job = start(fresh, source, tail=SAVING.format(save=save) + TAIL)
    job.wait_for("repeat part of the code above adjourn.standby()").says("pause at train.py:")
    standbys = paused_at(fresh, job, "train.py:3")
    rows = (fresh.folder / "metrics.csv").read_text().splitlines()
    assert rows == [str(step + 1) for step in range(len(rows))] and len(rows) > 10
    assert fail(fresh, job) == pids(standbys) and resumed_from_the_newest(job)


@pytest.mark.slow
def test_what_a_forked_worker_reads_and_makes_counts_as_the_standbys(fresh):
    source = """
        import adjourn, multiprocessing, pathlib
        def load(name):
            pathlib.Path(name).write_text(pathlib.Path("data").read_text())
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(load, [f"draft{ATTEMPT}"])
        os.rename(f"draft{ATTEMPT}", f"cache{ATTEMPT}")
        with open(f"cache{ATTEMPT}") as cache: data = cache.read()
        adjourn.standby()
        say("attempt", ATTEMPT, "has", data)
    """
    (fresh.folder / "data").write_text("old data")
    job = start(fresh, source)
    (first,) = paused_at(fresh, job, "train.py:9")
    (fresh.folder / "data").write_text("new data")
    until(lambda: not first.process.is_alive(), "the stale standby to go")
    until(lambda: first not in fresh.standbys(job), "the launcher to notice")
    standbys = paused_at(fresh, job, "train.py:9")
    assert fail(fresh, job) == pids(standbys)
    job.says("attempt 1 has new data")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["threading.Thread", "multiprocessing.get_context('fork').Process"]
)
@pytest.mark.parametrize("joined", ["below", "above"])
def test_a_threads_or_childs_write_waits_for_the_turn(fresh, kind, joined):
    # It stands for `torch.save`, whose native code opens the file unseen.
    library = """
        def save(text, path):
            os.write(sys.modules["ctypes"].libc_creat(path.encode(), 0o600), text.encode())
    """
    fresh.write(
        "import ctypes; ctypes.libc_creat = ctypes.CDLL(None).creat",
        "site-packages/sitecustomize.py",
        "",
    )
    source = f"""
        import adjourn, library, multiprocessing, threading
        (writer := {kind}(target=library.save, args=[ATTEMPT, "state"])).start()
        {"writer.join()" if joined == "above" else "pass"}
        adjourn.standby()
        writer.join()
    """
    job = start(fresh, source, library=library)
    if joined == "above":
        job.wait_for("train.py:4 waits for a thread or process of its own, in which library writes")
    standbys = paused_at(fresh, job, "train.py:3" if joined == "above" else "train.py:5")
    assert (fresh.folder / "state").read_text() == "0"
    assert fail(fresh, job) == pids(standbys) and (fresh.folder / "state").read_text() == "1"


@pytest.mark.slow
def test_packages_on_pythonpath_work_as_installed_ones_do(fresh):
    """Torch imports dill if it can. That one has no metadata here, and `lab` has."""
    package = "class Registry: pass\nregistry = Registry()\ndef extend(use_dill=True): pass\n"
    for name in "dill", "lab":
        fresh.write(package, f"extra/{name}/__init__.py", "")
    fresh.write("lab/__init__.py,,\n", "extra/lab-0.1.dist-info/RECORD", "")
    source = """
        import lab, torch
        print("attempt", ATTEMPT, "has dill:", "dill" in sys.modules)
        torch.optim.AdamW(torch.nn.Linear(4, 1).parameters())
    """
    job = start(fresh, source, env={"PYTHONPATH": str(fresh.folder / "extra")})
    standbys = paused_at(fresh, job, "train.py:3")
    assert fail(fresh, job) == pids(standbys)
    job.says("attempt 1 has dill: True").never_says("will repeat")


@pytest.mark.slow
def test_a_notice_names_the_users_line_for_a_library_that_is_only_on_pythonpath(fresh):
    fresh.write("print('hello')\nimport time; time.sleep(1)", "extra/lab/tags.py", "")
    job = start(fresh, "import lab.tags", env={"PYTHONPATH": str(fresh.folder / "extra")})
    job.wait_for("standbys pause at train.py:2, where lab ")
    assert "tags.py" not in job.output
    fail(fresh, job)


@pytest.mark.slow
def test_torch_is_left_alone_while_a_standby_is_paused_inside_its_import(fresh):
    fresh.write("open('log', 'w')\ndef extend(use_dill): pass", "site-packages/dill.py", "")
    job = start(fresh, "import torch\ntorch.optim.SGD([torch.ones(1)], lr=1)")
    job.wait_for("standbys pause at train.py:2, where torch (through dill) writes to log")
    standbys = fresh.ready_standbys(job, 1)
    assert fail(fresh, job) == pids(standbys)
