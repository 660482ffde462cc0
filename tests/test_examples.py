import sys

from harness import ROOT

EXAMPLES = ROOT / "examples"


def test_the_demo(run):
    job = run.start(sys.executable, EXAMPLES / "demo.py").ends(0)
    job.says("killed by SIGKILL", "restarting (1 of 1)", "resuming after step 100", "bit for bit")
