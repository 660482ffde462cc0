"""`--report` is written however the job ends, and harms no other output."""

import json
import sys

import pytest
from harness import BIN


@pytest.mark.parametrize(
    ("report", "redirect"),
    [("/dev/stdout", ">"), ("/dev/stdout", ">>"), ("/dev/fd/1", "| cat >"), ("log", ">")],
)
def test_a_report_to_stdout_joins_the_log(run, report, redirect):
    command = f"{BIN}/adjourn run --report {report} --no-python echo during"
    run.start("sh", "-c", f"(echo before; {command}; echo after) {redirect} log").ends(0)
    before, during, *lines, after = (run.folder / "log").read_text().splitlines()
    assert (before, during, after) == ("before", "during", "after")
    assert json.loads("".join(lines))["outcome"] == "ok"


def test_what_may_hold_a_secret_is_private_and_the_rest_follows_the_umask(run):
    flags = "--log-dir=logs --report=report --metrics=job.prom"
    job = f"TORCHELASTIC_ERROR_FILE=error {BIN}/adjourn run {flags} --no-python false --key=made-up"
    run.start("sh", "-c", f"umask 022; {job}; {BIN}/adjourn report logs --html=page").ends(0)
    private = dict.fromkeys(["logs/events.jsonl", "report", "page"], 0o600)
    modes = {**private, "logs": 0o755, "job.prom": 0o644, "error": 0o644}
    assert {name: (run.folder / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "assignment.Assignment.say_restarting = fault",
        "channel.Channel.read = after_restart(channel.Channel.read)",
        "store_client.StoreLog.decide = after_restart(store_client.StoreLog.decide)",
    ],
    ids=["main thread", "socket thread", "store thread"],
)
def test_an_error_in_the_launcher_is_a_cause(run, fault):
    launcher = f"""
        import os, sys
        from adjourn._cli import main
        from adjourn._control import channel, store_client
        from adjourn._launch.nodes import assignment
        pid = os.getpid()
        def fault(*_):
            raise ZeroDivisionError("our own bug")
        def after_restart(function):
            return lambda *a: (fault if os.getpid() == pid and os.path.exists("1") else function)(*a)
        {fault}
        sys.exit(main(sys.argv[2:]))
    """
    before = sys.executable, run.write(launcher, "launch.py", prelude="")
    script = "touch $TORCHELASTIC_RESTART_COUNT; sleep 600 & sleep 0.5; exit 5"
    job = run.launch("--max-restarts=1", "--no-python", "sh", "-c", script, before=before).ends(1)
    job.says("internal error in the launcher (ZeroDivisionError: our own bug)", "Traceback")
    first, last = (entry["cause"] for entry in job.report["attempts"])
    assert (first["status"], job.report["outcome"]) == (5, "failed")
    assert "our own bug" in last["message"] and "launch.py" in last["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_hook_that_raised_is_in_the_report(run, fails):
    job = run.adjourn(
        f"""
        with adjourn.process_group() as group:
            group.on_close(lambda: 1 / (rank != 1))
            dist.barrier()
            assert rank == 1 or not {fails}, "bad batch"
            time.sleep(600 * {fails})
        """
    ).ends(1 if fails else 0)
    (error,) = job.report["hook_errors"]
    assert (error["ranks"], error["location"]) == ([1], "train.py:3")
    assert error["message"].startswith("ZeroDivisionError") and len(job.report["attempts"]) == 1


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--report", "--events", "--metrics"])
def test_a_flag_replaces_only_a_file_of_its_own_kind(run, flag):
    """The flag's value is forgotten, so it takes the script's name."""
    run.write("print('a week of work')", prelude="")
    job = run.command("run", flag, "train.py", run.write("rate = 0.1", "config.py", prelude=""))
    job.ends(2).says(f"{flag}: train.py exists, and is not a")
    assert (run.folder / "train.py").read_text() == "print('a week of work')"
    (run.folder / "output").touch()
    for _ in range(2):
        run.command("run", flag, "output", "--no-python", "true").ends(0)
    assert (run.folder / "output").read_text()


@pytest.mark.slow
def test_a_file_that_the_script_writes_is_not_replaced_at_the_end(run):
    script = "echo accuracy > results; until grep -qs 'attempts_total.* 1' metrics; do sleep 0.1; done; echo loss > metrics"
    (run.folder / "logs").mkdir()
    (run.folder / "logs" / "events.jsonl").write_text('{"loss": 1}\n')
    flags = "--report=results", "--metrics=metrics", "--log-dir=logs"
    job = run.command("run", *flags, "--no-python", "sh", "-c", script).ends(0)
    job.says("a file of another kind is there", '"outcome": "ok"', "no event log is kept")
    texts = [
        (run.folder / name).read_text() for name in ("results", "metrics", "logs/events.jsonl")
    ]
    assert texts == ["accuracy\n", "loss\n", '{"loss": 1}\n']
