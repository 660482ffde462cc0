"""`--progress-timeout`, and the notice that stands in for it."""

import subprocess
import time

import pytest
from harness import events_in
from node_jobs import all_end_alike, static

STEPS = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
"""
# For the launcher, which does not run the script.
SOON = "from adjourn._model import timeouts; timeouts.NOTICE_SECONDS = 2"


def test_a_restart_recovers_and_each_place_has_its_stack(run):
    source = """
    def first(): time.sleep(600)
    def second(): time.sleep(600)
    attempt or (first if rank else second)()
    """
    flags = "--progress-timeout=3", "--max-restarts=1"
    job = run.adjourn(STEPS + source, *flags, ranks=3).ends(0)
    job.says(
        "no rank has completed a collective for", "train.py:6 in first", "train.py:7 in second"
    )
    assert (job.cause["kind"], job.cause["ranks"]) == ("stall", [0, 1, 2])


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "blamed", "line"),
    [
        ("rank == 1 and time.sleep(600); dist.barrier()", [1], 3),
        ("import ctypes; ctypes.PyDLL(None).sleep(600)", [0, 1], 3),
    ],
    ids=["one rank", "holding the GIL"],
)
def test_a_hang_before_the_first_collective(run, hang, blamed, line):
    job = run.adjourn(f'dist.init_process_group("gloo")\n{hang}', "--progress-timeout=2").ends(1)
    assert (job.cause["ranks"], job.cause["location"]) == (blamed, f"train.py:{line}")


@pytest.mark.slow
def test_time_without_a_group_does_not_count_and_any_ranks_progress_does(run):
    source = """
        time.sleep(5)
        dist.init_process_group("gloo")
        pair = dist.new_group([1, 2])
        for step in range(100 * (rank > 0)):
            time.sleep(0.1)
            if step < 50:
                dist.all_reduce(torch.ones(1), group=pair)
            else:
                (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank)
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(6)
    """
    jobs = static(run, source, "--progress-timeout=3", ranks=(1, 2))
    all_end_alike(jobs, 0)
    jobs[0].never_says("adjourn: stall")


@pytest.mark.slow
def test_a_rank_whose_watch_has_failed_is_no_longer_timed(run):
    source = """
    import ctypes
    from adjourn._torch.progress import Progress
    Progress.update = lambda self: 1 / 0
    while not os.path.exists("go"):
        time.sleep(0.02)
    ctypes.PyDLL(None).sleep(12)  # with the GIL
    """
    job = run.adjourn(STEPS + source, "--progress-timeout=3", ranks=1)
    job.wait_for("the watch on progress")
    (run.folder / "go").touch()
    job.ends(0).never_says("adjourn: stall")


@pytest.mark.slow
def test_a_hang_on_two_nodes_is_one_failure(run):
    jobs = static(run, STEPS + "    time.sleep(600)", "--progress-timeout=2")
    (attempt,) = all_end_alike(jobs, 1)["attempts"]
    assert attempt["cause"]["ranks"] == [0, 1]
    jobs[1].says("adjourn: stall: no rank has completed")


@pytest.mark.slow
def test_a_debuggers_prompt_is_no_lack_of_progress(run):
    source = STEPS + "    rank or breakpoint()\n    dist.barrier()"
    job = run.adjourn(source, "--progress-timeout=3", stdin=subprocess.PIPE).wait_for("(Pdb)")
    time.sleep(8)
    with job.process.stdin as prompt:
        prompt.write(b"continue\n")
    job.ends(0).never_says("adjourn: stall")


@pytest.mark.slow
def test_without_the_flag_there_are_notices_that_get_rarer(run):
    source = """
    while not os.path.exists("go"):
        time.sleep(0.05)
    for _ in range(60):
        time.sleep(0.05)
        dist.all_reduce(torch.ones(1))
    say("woke up")
    """
    run.write(SOON, "site/sitecustomize.py", prelude="")
    job = run.adjourn(STEPS + source, "--events=log", env={"PYTHONPATH": "site"})
    job.wait_for("no failure yet: no rank has completed a collective", 2)
    (run.folder / "go").touch()
    waits = [int(line.split()[-2]) for line in job.ends(0).lines if "no failure yet: no" in line]
    job.says("woke up")
    assert waits[1] >= 2 * waits[0]
    names = [event["event"] for event in events_in(run.folder / "log")]
    assert "progress" in names[names.index("hang") :]
