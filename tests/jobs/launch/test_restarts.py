"""Waits between restarts, and giving up, in real jobs."""

import re
import signal

import pytest
from harness import free_port

FAILS = "raise OSError(f'away at {time.time()}')"


def test_a_crash_loop_takes_two_lines_an_attempt(run):
    job = run.adjourn(FAILS, "--max-restarts=3", "--restart-wait=0.1").ends(1)
    after_the_first = job.lines[job.lines.index("adjourn: restarting (1 of 3)") + 1 :]
    assert [line.endswith(", as before") for line in after_the_first] == [True, False] * 3
    assert re.findall(r"after a wait of (\S+) s", job.output) == ["0.1", "0.2"]
    assert job.lines[-1] == "adjourn: giving up: the restarts are used up (--max-restarts=3)"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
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


@pytest.mark.slow
def test_stopping_after_equal_failures(run):
    source = f"assert os.environ['TORCHELASTIC_RESTART_COUNT'] != '1'\n{FAILS}"
    job = run.adjourn(
        source, "--max-restarts=9", "--stop-after-repeats=2", "--restart-wait=0"
    ).ends(1)
    assert len(job.report["attempts"]) == 4 and "2 equal failures in a row" in job.lines[-1]


@pytest.mark.slow
def test_a_healthy_stretch_refills_the_budget(run):
    source = f"time.sleep(6 if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' else 0)\n{FAILS}"
    job = run.adjourn(source, "--max-restarts=1", "--refill-after=5", ranks=1).ends(1)
    assert len(job.report["attempts"]) == 3 and job.lines.count("adjourn: restarting (1 of 1)") == 2
