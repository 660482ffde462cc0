"""When the launcher restarts at once, when it waits, and when it gives up."""

import random
import re
import signal

import pytest
from harness import free_port

from adjourn._model import restart_policy
from adjourn._model.cause import Cause, died
from adjourn._model.restart_policy import History, Policy

YOUNG, OLD = 0.3, 600.0
KILL = died(1, -signal.SIGKILL, "host", 7)


def error(message="OSError: away for 1.5 s", line=9, rank=0):
    return Cause("exception", (rank,), message, f"train.py:{line}", detail=f"Traceback\n{message}")


def histories(failures, policy=None):
    history = History()
    for restarts, (cause, seconds) in enumerate(failures):
        history = restart_policy.record(policy or Policy(), history, cause, seconds, restarts)
        yield history


@pytest.mark.parametrize(
    ("failures", "waits"),
    [
        ([(error(), YOUNG)] * 8, [0, 2, 4, 8, 16, 32, 60, 60]),
        (
            [(error("OSError: refused"), YOUNG), (error("OSError: timed out", rank=3), YOUNG)],
            [0, 2],
        ),
        ([(error(), YOUNG), (error(line=20), YOUNG), (error("KeyError: 1"), YOUNG)], [0, 0, 0]),
        ([(error(), YOUNG), (error(line=20), YOUNG)] * 2, [0, 0, 2, 4]),
        ([(error(), YOUNG)] * 3 + [(error(), OLD), (error(), YOUNG)], [0, 2, 4, 0, 2]),
        ([(error(), OLD)] * 3, [0, 0, 0]),
        ([(KILL, YOUNG)] * 3, [0, 0, 0]),
    ],
)
def test_the_waits(failures, waits):
    assert [history.wait for history in histories(failures)] == waits


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_failures(seed):
    rng = random.Random(seed)
    causes = [error(), error("OSError: away for 20.25 s", rank=1), error(line=20), KILL]
    failures = [(rng.choice(causes), rng.choice([YOUNG] * 5 + [10.0, OLD])) for _ in range(200)]
    policy = Policy(rng.choice([0, 2]), refill_after=rng.choice([None, 60]))
    refunded, run = 0, []
    for index, history in enumerate(histories(failures, policy)):
        cause, seconds = failures[index]
        assert 0 <= history.wait <= (60 if policy.first_wait else 0)
        if index == 0 or cause is KILL or seconds > YOUNG:
            assert history.wait == 0
        if policy.refill_after and seconds == OLD:
            refunded, run = index, []
        run = [*run, cause] if run and run[-1].location == cause.location else [cause]
        assert (history.refunded, history.repeats) == (refunded, len(run))


def test_failures_are_equal_apart_from_their_numbers():
    messages = "KeyError: 'label' in 3f9a", "KeyError: 'label' in 77", "KeyError: 'image' in 77"
    first, second, third = (restart_policy.signature(error(message)) for message in messages)
    assert first == second != third


FAILS = "raise OSError(f'away at {time.time()}')"


def test_a_crash_loop_takes_two_lines_an_attempt(run):
    job = run.adjourn(FAILS, "--max-restarts=3", "--restart-wait=0.1").ends(1)
    after_the_first = job.lines[job.lines.index("adjourn: restarting (1 of 3)") + 1 :]
    assert [line.endswith(", as before") for line in after_the_first] == [True, False] * 3
    assert re.findall(r"after a wait of (\S+) s", job.output) == ["0.1", "0.2"]
    assert job.lines[-1] == "adjourn: giving up: the restarts are used up (--max-restarts=3)"


@pytest.mark.parametrize("nodes", [2, 1])
def test_all_nodes_wait_alike_until_ctrl_c(run, nodes):
    name, port = run.write(f"say('running')\nif rank == 0: {FAILS}\ntime.sleep(600)"), free_port()
    flags = [f"--nnodes={nodes}", f"--master-port={port}", "--max-restarts=5"]
    # The policy is node 0's.
    jobs = [
        run.launch(*flags, f"--node-rank={node}", f"--restart-wait={600 + node}", name, ranks=1)
        for node in range(nodes)
    ]
    for job in jobs:
        job.wait_for("restarting (2 of 5) after a wait of 600 s")
    jobs[-1].send(signal.SIGINT)
    for job in jobs:
        assert job.ends(130).report == jobs[0].ends(130).report
        assert job.output.count("running") <= 2


def test_stopping_after_equal_failures(run):
    source = f"assert os.environ['TORCHELASTIC_RESTART_COUNT'] != '1'\n{FAILS}"
    job = run.adjourn(
        source, "--max-restarts=9", "--stop-after-repeats=2", "--restart-wait=0"
    ).ends(1)
    assert len(job.report["attempts"]) == 4 and "2 equal failures in a row" in job.lines[-1]


def test_a_healthy_stretch_refills_the_budget(run):
    source = f"time.sleep(6 if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' else 0)\n{FAILS}"
    job = run.adjourn(source, "--max-restarts=1", "--refill-after=5", ranks=1).ends(1)
    assert len(job.report["attempts"]) == 3 and job.lines.count("adjourn: restarting (1 of 1)") == 2
