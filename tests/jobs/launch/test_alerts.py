"""`--on-failure`."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import ROOT, events_in, until
from node_jobs import static

FAILS_ONCE = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo")
    if attempt == 0 and rank == 1:
        raise ValueError("$(touch run); `touch run` <!channel> " + "x" * 100_000)
    dist.barrier()
    say("restarted")
"""
WAITS = """
    dist.init_process_group("gloo")
    dist.barrier()
    say("READY")
    time.sleep(600)
"""


@pytest.mark.slow
def test_each_failure_is_one_alert_which_the_restart_does_not_wait_for(run):
    command = "until test -e go; do sleep 0.05; done; cat >> alerts"
    job = run.adjourn(FAILS_ONCE, "--max-restarts=1", "--events=log", "--on-failure", command)
    job.wait_for("restarted", 2)
    (run.folder / "go").touch()
    job.ends(0).never_says("warning")
    failures = [event for event in events_in(run.folder / "log") if event["event"] == "failure"]
    assert events_in(run.folder / "alerts") == failures and len(failures) == 1
    assert not (run.folder / "run").exists()


def test_a_failure_that_ends_a_group_and_then_its_processes_is_one_alert(run):
    source = """
        for attempt in adjourn.attempts(2):
            with attempt:
                assert rank == 0
                dist.barrier()
    """
    job = run.adjourn(source, "--on-failure=cat >> alerts").ends(1)
    attempts = sorted(alert["attempt"] for alert in events_in(run.folder / "alerts"))
    assert attempts == [0, 1] and len(job.report["attempts"]) == 2


def test_a_command_that_fails_costs_one_line(run):
    command = r"printf 'first\nlast \033[2J\n' >&2; exit 3"
    job = run.adjourn("sys.exit(7)", "--events=log", "--on-failure", command, ranks=1).ends(7)
    run.command("report", "log").ends(0).says("train.py failed with status 7")
    line = r"adjourn: warning: the --on-failure command exited with status 3: last \x1b[2J"
    assert job.lines[1:] == [line]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, signal.SIGINT, pytest.param(None, id="in time")],
)
def test_a_command_that_hangs_is_ended_with_all_that_it_has_started(run, number):
    command = "trap '' TERM; setsid sleep 600 & touch started; sleep 600"
    job = run.adjourn("sys.exit(7)", "--on-failure", command, "--events=log", ranks=1)
    until((run.folder / "started").exists, "the command")
    until(lambda: events_in(run.folder / "log")[-1]["event"] == "end", "the job's end")
    if number == signal.SIGKILL:
        job.send(number).ends(-number)
    elif number:
        job.send(number).ends(7).says("cut short for 1 failure")
    else:
        job.ends(7).says("the --on-failure command was ended after 20 s")


@pytest.mark.slow
def test_a_signal_is_no_failure(run):
    job = run.adjourn(WAITS, "--on-failure=touch alerts").wait_for("READY", 2)
    job.send(signal.SIGTERM).ends(143)
    assert not (run.folder / "alerts").exists()


@pytest.mark.slow
def test_the_loss_of_node_0_is_told_by_the_next_node(run):
    jobs = static(run, WAITS, "--on-failure=cat >> alerts", ranks=(1, 1, 1))
    for job in jobs:
        job.wait_for("READY")
    jobs[0].send(signal.SIGKILL).ends(-signal.SIGKILL)
    for job in jobs[1:]:
        job.ends(1)
    (alert,) = events_in(run.folder / "alerts")
    assert alert["ranks"] == [0] and alert["launcher"].endswith(f":{jobs[1].process.pid}")


@pytest.mark.slow
def test_the_manuals_webhook(run):
    received = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    page = (ROOT / "docs" / "unattended.md").read_text()
    run.write(re.search(r"```python\n(# alert\.py.*?)```", page, re.DOTALL)[1], "alert.py", "")
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        run.adjourn(FAILS_ONCE, "--on-failure=python alert.py", env=env).ends(1)
        server.shutdown()
    (message,) = received
    assert "failed at train.py:5" in message["text"] and "&lt;!channel&gt;" in message["text"]
