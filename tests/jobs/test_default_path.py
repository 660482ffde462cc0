"""The features as users get them: with new interpreters, and standbys that are ready at each fault.

Standbys, spare nodes, stragglers, frameworks and the demo have such tests in their own files.
"""

import json
import re
import signal

import pytest
from harness import events_in, until
from kept_jobs import ends_equal, launch, lines_of_keep
from standby_jobs import pids

# `hold()` keeps an attempt healthy until the test has seen the standbys for the next one.
HOLD = """
    say("attempt", attempt, "runs in", os.getpid())
    def hold():
        done = torch.zeros(1)
        while not done:
            time.sleep(0.05); done += os.path.exists(f"go{attempt}"); dist.all_reduce(done)
"""


def restart_from_standbys(run, job, attempt):
    job.wait_for(f"attempt {attempt} runs in", 2)

    def running(number):
        return set(map(int, re.findall(rf"attempt {number} runs in (\d+)", job.output)))

    until(lambda: running(attempt).isdisjoint(pids(run.standbys(job))), "the next standbys")
    standbys = run.ready_standbys(job, 2)
    (run.folder / f"go{attempt}").touch()
    job.wait_for(f"attempt {attempt + 1} runs in", 2)
    assert running(attempt + 1) == pids(standbys), job.output


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keep_loses_no_step_and_the_failure_is_reported_everywhere(fresh, shard):
    source = f"""{HOLD}
    dist.init_process_group("gloo")
    objects = build(shard={shard})
    state = adjourn.keep(**objects, every={1 if shard else None})
    def at(moment, step):
        if (attempt, moment, step) == (0, "start", 3):
            hold(); rank and kill()
    train(objects, state, 6, at)
    check(objects, 6, shard={shard})
    """
    flags = (
        "--log-dir=logs",
        "--metrics=job.prom",
        "--on-failure=cat > alert",
        "--health-check=true",
    )
    restart_from_standbys(fresh, job := launch(fresh, source, *flags), 0)
    (line,) = lines_of_keep(ends_equal(job))
    assert line.startswith("resuming at step 3 from memory")
    alert = json.loads((fresh.folder / "alert").read_text())
    assert alert["cause"]["ranks"] == job.cause["ranks"] == [1]
    assert "restore" in [each["event"] for each in events_in(fresh.folder / "logs/events.jsonl")]
    assert re.search(r'kind="signal"} 1\n', (fresh.folder / "job.prom").read_text())
    fresh.command("report", "logs").ends(0).says("2 attempts, 1 failure")


@pytest.mark.slow
def test_each_kind_of_fault_is_named_also_in_ranks_that_were_standbys(fresh):
    source = f"""{HOLD}
    dist.init_process_group("gloo")
    attempt < 5 and hold()
    if attempt == 0:
        assert rank == 0, "bad batch"
    elif attempt == 1 and rank:
        dist.broadcast(torch.ones(1), 0)
    elif attempt == 2 and rank:
        sys.exit()
    elif attempt == 3 and rank or attempt == 4:
        time.sleep(600)
    dist.all_reduce(torch.ones(1))
    """
    job = launch(fresh, source, "--hang-timeout=6", "--progress-timeout=12", restarts=5)
    for attempt in range(5):
        restart_from_standbys(fresh, job, attempt)
    causes = [each["cause"] for each in job.ends(0).report["attempts"][:-1]]
    assert [each["kind"] for each in causes] == ["exception", "mismatch", "left", "stall", "stall"]
    assert [causes[n]["ranks"] for n in (0, 2, 3)] == [[1]] * 3


@pytest.mark.slow
def test_a_former_standby_retries_is_preempted_and_leaves_its_state_for_the_next_job(fresh):
    source = f"""{HOLD}
    for each in adjourn.attempts(2, backend="gloo"):
        with each as group:
            objects = build()
            state = adjourn.keep(**objects, folder="kept")
            if "AGAIN" in os.environ:
                train(objects, state, state.step + 2); check(objects, state.step)
                continue
            train(objects, state, state.step + 2 + attempt)  # a restart's first step runs again
            if attempt == 0:
                hold(); rank and kill(); dist.barrier()
            assert not rank or state.step > 4, "a passing fault"
            dist.barrier(); say("TRAINING")
            while not group.should_stop():
                train(objects, state, state.step + 1)
    """
    restart_from_standbys(fresh, job := launch(fresh, source), 0)
    job.wait_for("TRAINING", 2).send(signal.SIGTERM).ends(143)
    job.says("retrying in the same processes", "is saved in")
    ends_equal(fresh.launch("train.py", env={"AGAIN": "1"})).says(f"from {fresh.folder}/kept")
