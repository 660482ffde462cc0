"""Only further variants of a test may be left out of CI."""

import sys

import pytest
from harness import ROOT, TESTS


@pytest.mark.slow
def test_ci_runs_every_test_function(run):
    def functions(selection):
        folders = TESTS, TESTS / "nccl"
        flags = "--collect-only", "-q", f"--rootdir={ROOT}", "-p", "no:cacheprovider"
        jobs = [
            run.start(sys.executable, "-m", "pytest", *flags, "-m", selection, f) for f in folders
        ]
        return {
            line.partition("[")[0] for job in jobs for line in job.ends(0).lines if "::" in line
        }

    everything = functions("")
    assert len(everything) > 500 and functions("not extra") == everything
