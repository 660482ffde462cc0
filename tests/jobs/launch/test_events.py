"""`--events`, `--metrics`, `--event-log-handler`, and the times in the report and on the console."""

import json
import os
import re
import signal
import sys
from datetime import datetime

import pytest
from harness import CONSOLE_TIME, events_in, free_port, until
from kept_jobs import TOY
from node_jobs import c10d, static

FAILS_TWICE = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    if attempt < 2 and rank == 1:
        raise ValueError("bad\\nbatch")
    dist.barrier()
"""
TRAINS = """
    dist.init_process_group("gloo")
    stop = torch.zeros(1)
    while not stop:
        time.sleep(0.02)
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
"""
SLOW_STORE = """
    import time
    from adjourn._control.store_client import StoreLog
    def post(log, entry, *args, post=StoreLog.post, **kwargs):
        time.sleep(1 if type(entry).__name__ == "RestoreNotice" else 0)
        return post(log, entry, *args, **kwargs)
    StoreLog.post = post
"""


def names(events):
    return [event["event"] for event in events if event["event"] != "progress"]


def story(run, name):
    return json.loads(run.command("report", name, "--json").ends(0).output)


def test_a_job_with_restarts_in_every_form(run):
    flags = "--max-restarts=2", "--restart-wait=0.5", "--log-dir=new/logs", "--metrics=job.prom"
    job = run.adjourn(FAILS_TWICE, *flags, '--rdzv-id=a"b', "--event-log-handler=console").ends(0)
    events = events_in(run.folder / "new" / "logs" / "events.jsonl")
    attempt = ["attempt", "first_step", "failure", "restart"]
    assert names(events) == ["start", *attempt, *attempt, "attempt", "first_step", "end"]
    times = [datetime.fromisoformat(event["time"]) for event in events]
    assert times == sorted(times) and all(time.tzinfo for time in times)
    assert {event["format"] for event in events} == {1}
    failures = [event for event in events if event["event"] == "failure"]
    assert [(each["attempt"], each["restarts_left"]) for each in failures] == [(0, 2), (1, 1)]
    assert failures[0]["cause"] == job.cause and failures[0]["hosts"] == [job.cause["host"]]

    report = job.timed_report
    spans = [each[key] for each in report["attempts"] for key in ("started", "ended")]
    assert (reported := [report["started"], *spans, report["ended"]]) == sorted(reported)
    ours = [line for line in job.timed_output.splitlines() if line.startswith("adjourn:")]
    assert len(ours) == 4 and all(map(CONSOLE_TIME.search, ours)), ours

    metrics = (run.folder / "job.prom").read_text().splitlines()
    for line in "attempts_total{} 3", 'failures_total{},kind="exception"} 2', "running{} 0":
        labels = f'{{run_id="a\\"b",file="{run.folder}/job.prom"' + ("" if "kind" in line else "}")
        assert f"adjourn_{line.replace('{}', labels)}" in metrics
    assert all(re.fullmatch(r"# .*|adjourn_\w+\{.*\} [\d.]+", line) for line in metrics)

    handled = [json.loads(line) for line in job.lines if line.startswith('{"name"')]
    assert [json.loads(each["metadata"]["metadata"]) for each in handled] == events
    assert handled[-1]["name"] == "torchelastic.worker.status.SUCCEEDED"
    assert [each["metadata"]["global_rank"] for each in handled if each["source"] == "WORKER"] == [
        1,
        1,
    ]

    run.command("report", "new/logs").ends(0).says("3 attempts, 2 failures", "(2 times, last at")
    assert story(run, job._report)["failures"][1]["time"] == report["attempts"][1]["ended"]


@pytest.mark.slow
def test_retries_in_the_process_and_a_restore(run):
    source = """
for retry in adjourn.attempts(2):
    with retry as group:
        objects = build()
        def at(moment, step):
            assert group.attempt or (rank, step, moment) != (1, 3, "start")
        train(objects, adjourn.keep(**objects), 5, at)
"""
    run.write(SLOW_STORE, "site/sitecustomize.py", prelude="")
    run.adjourn(TOY + source, "--events=log", env={"PYTHONPATH": "site"}).ends(0)
    events = [event for event in events_in(run.folder / "log") if event["event"] != "notice"]
    assert names(events)[2:] == ["first_step", "failure", "attempt", "restore", "first_step", "end"]
    assert [events[4][key] for key in ("attempt", "in_process")] == [1, True]
    assert events[5]["step"] == 3


@pytest.mark.slow
def test_the_log_outlives_a_killed_launcher_and_the_next_run_goes_on_in_it(run):
    log = run.folder / "log"
    job = run.adjourn(TRAINS, "--events=log")
    until(lambda: "first_step" in names(events_in(log)), "the first step")
    assert story(run, "log")["outcome"] is None
    job.send(signal.SIGKILL).ends(-signal.SIGKILL)
    with log.open("a") as file:
        file.write('{"time": "2026-12-')
    job = run.adjourn(TRAINS, "--events=log")
    until(lambda: log.read_text().count('"first_step"') == 2, "the second run's first step")
    job.send(signal.SIGTERM).ends(143)
    told = story(run, "log")
    assert (told["runs"], told["outcome"], told["failures"]) == (2, "interrupted", [])
    assert told["notes"] == [
        "Run(s) 1 of 2 had no end: the launcher was killed.",
        "1 line(s) could not be read, and are left out.",
    ]


@pytest.mark.slow
def test_barriers_and_the_start_of_ddp_are_no_step(run):
    source = """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        dist.barrier()
    """
    run.adjourn(source, "--events=log").ends(0)
    assert names(events_in(run.folder / "log")) == ["start", "attempt", "end"]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("target", ["/dev/full", "fifo"])
def test_a_log_that_takes_nothing_costs_one_warning(run, target):
    os.mkfifo(run.folder / "fifo")
    job = run.adjourn(FAILS_TWICE, "--max-restarts=2", "--restart-wait=0", f"--events={target}")
    assert job.ends(0).says("--events: cannot write to").output.count("warning") == 1


@pytest.mark.slow
def test_a_report_that_hangs_is_printed_and_the_log_has_its_end(run):
    script = run.write("os.mkfifo('report.json')")
    job = run.command("run", "--report=report.json", "--events=log", script).ends(0)
    job.says("cannot write the report to report.json (no answer in 5 s)", '"outcome": "ok"')
    assert events_in(run.folder / "log")[-1]["event"] == "end"


def test_a_log_on_standard_output_keeps_what_the_ranks_print(run):
    job = run.adjourn("say('hello')", "--events=/dev/stdout").ends(0)
    assert job.lines.count("hello") == 2 and story(run, job._log)["outcome"] == "ok"


@pytest.mark.slow
def test_a_handler_that_torch_lacks(run):
    job = run.adjourn("say('started')", "--event-log-handler=nope", "--events=log").ends(2)
    assert len(job.says("torch has none named 'nope'").lines) == 1
    assert names(events_in(run.folder / "log")) == ["start", "failure", "end"]


@pytest.mark.slow
def test_launchers_that_share_a_log_tell_one_story_and_send_one_alert(run):
    flags = "--max-restarts=2", "--restart-wait=0", "--events=log", "--on-failure=cat >> alerts"
    for job in static(run, FAILS_TWICE, *flags):
        job.ends(0)
    assert names(events_in(run.folder / "log")).count("failure") == 4
    assert [
        alert["attempt"]
        for alert in sorted(events_in(run.folder / "alerts"), key=lambda e: e["time"])
    ] == [0, 1]
    told = story(run, "log")
    assert (told["runs"], told["attempts"], len(told["failures"]), told["outcome"]) == (
        1,
        3,
        2,
        "ok",
    )


@pytest.mark.slow
def test_a_node_that_comes_and_goes(run):
    name, port, log = run.write(TRAINS), free_port(), run.folder / "log"
    quick = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1"

    def wait_for_step(count):
        until(lambda: names(events_in(log)).count("first_step") == count, lambda: first.output)

    first = c10d(run, name, port, "1:2", quick, "--events=log")
    wait_for_step(1)
    second = c10d(run, name, port, "1:2", quick)
    wait_for_step(2)
    second.send(signal.SIGTERM).ends(143)
    wait_for_step(3)
    (run.folder / "stop").touch()
    first.ends(0)
    assert [name for name in names(events_in(log)) if "node" in name] == [
        "node_joined",
        "node_left",
    ]


def test_reading_a_log_imports_no_torch(run):
    source = "from adjourn._cli import main; import sys; main(['report', sys.argv[1]]); assert 'torch' not in sys.modules"
    sample = os.path.join(os.path.dirname(__file__), "..", "..", "formats", "events-1.jsonl")
    run.start(sys.executable, "-c", source, sample).ends(0).says("training")
