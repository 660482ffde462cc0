"""A launcher whose main thread is blocked, as on a hung file system."""

import os
import signal

import pytest
from harness import until

# Before an attempt the launcher looks at the script's files. A FIFO stands for their file system.
BLOCKS = """
    from adjourn._launch.agent import standby_schedule
    from adjourn._launch.start import stuck
    import signal, threading, time
    stuck._STUCK_SECONDS = 1
    def begin(self, count):
        {preparation}
        print("BLOCKED", flush=True)
        open("fifo")
    standby_schedule.Startup.begin = begin
    from adjourn._cli import main
    main(["run", "train.py"])
"""
MASK = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"
OTHER_THREAD = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"


@pytest.mark.slow
@pytest.mark.parametrize(
    "preparation",
    ["pass", MASK, f"{OTHER_THREAD}; {MASK}"],
    ids=["handled", "left pending", "taken by another thread"],
)
def test_sigterm_ends_it_and_its_processes(run, preparation):
    os.mkfifo(run.folder / "fifo")
    run.write("")
    name = run.write(BLOCKS.format(preparation=preparation), "launcher.py", prelude="")
    job = run.start("python", name).wait_for("BLOCKED").send(signal.SIGTERM)
    job.wait_for("cannot act on SIGTERM").says("launcher.py:8 in begin")
    until(lambda: not job.processes(), "the keeper's clean-up")
    job.ends(143)
    assert list((run.folder / "jobs").iterdir()) == []
