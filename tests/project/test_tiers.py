"""Only further variants of a test may be left out of CI."""

import runpy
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


@pytest.mark.slow
def test_the_check_for_real_gpus_names_tests_that_exist_and_outlasts_one_that_hangs(run):
    check = runpy.run_path(str(TESTS / "nccl" / "quick_check.py"))
    names = [TESTS / "nccl" / name for name in check["TESTS"]]
    flags = "--collect-only", "-q", "-m", "", "-p", "no:cacheprovider"
    run.start(sys.executable, "-m", "pytest", *flags, *names).ends(0).says(f"{len(names)} tests")
    source = f"""
        import runpy
        check = runpy.run_path({str(TESTS / "nccl" / "quick_check.py")!r})["check"]
        say(check("hangs", ["sh", "-c", "sleep 1000; true"], 1, time.monotonic() + 60))
        say(check("too late", ["false"], 60, time.monotonic()))
    """
    run.python(source).ends(0).says("TIMED OUT", "hangs\nFalse", "NOT RUN", "too late\nTrue")
