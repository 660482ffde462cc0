"""A console or a folder of logs that takes nothing."""

import collections
import signal
import threading
from types import SimpleNamespace

import pytest

from adjourn._launch.agent import output
from adjourn._launch.config import LogOptions
from adjourn._launch.start import stuck
from adjourn._model.cause import Cause
from adjourn._os import threads


@pytest.fixture
def gate(monkeypatch):
    """Stands for a call that hangs until the test's end."""
    monkeypatch.setattr(output, "_unfinished", [])
    monkeypatch.setattr(output, "OUTPUT_SECONDS", 0.01)
    monkeypatch.setattr(output, "_IN_ORDER_SECONDS", 0.01)
    yield (event := threading.Event())
    event.set()


def test_the_console_gets_the_newest_lines_and_a_count_of_the_rest(gate, monkeypatch, capfd):
    monkeypatch.setattr(output, "_worker", worker := threads.Worker(print))
    monkeypatch.setattr(output, "_MOST_QUEUED", 5)
    began, written = threading.Event(), collections.deque()
    output.write_to_console(lambda: began.set() or gate.wait())
    assert began.wait(60)
    for number in range(100):
        output.write_to_console(lambda number=number: written.append(number))
    assert len(output._unfinished) == 6
    gate.set()
    assert worker.finish(60).wait(0) and list(written) == [95, 96, 97, 98, 99]
    assert "95 of adjourn's messages are missing" in capfd.readouterr().err


def test_a_sigterm_from_before_the_last_wait_ends_it_after_a_success_too(gate, monkeypatch):
    monkeypatch.setattr(stuck, "_signals", [signal.SIGTERM])
    output.add_to_backlog(threads.Task(gate.wait))
    threads.bounded(lambda: output.wait_for_backlog([], has_failed=False), 60)


def test_hung_log_files_hold_up_neither_an_attempts_end_nor_the_next_start(
    gate, monkeypatch, tmp_path, capfd
):
    job = SimpleNamespace(
        logs=LogOptions(str(tmp_path), "3"), rendezvous=SimpleNamespace(run_id="job")
    )
    logs = output.RankLogs(job, str(tmp_path))
    environments = {0: {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}}
    paths = logs.begin(environments)[0]
    held = output.HeldOutput(str(tmp_path / "standby"), paths)
    (tmp_path / "standby.stdout").write_text("imported")

    def hang(*_, **__):
        gate.wait()
        raise OSError

    monkeypatch.setattr(output, "open", hang, raising=False)
    monkeypatch.setattr(output.LogLayout, "reify", hang)
    threads.bounded(held.pass_on, 60)
    held.close()
    threads.bounded(lambda: logs.end(Cause("exception", (0,), "bad batch")), 60)
    monkeypatch.setattr(output, "_STALL_SECONDS", 0.01)
    assert threads.bounded(lambda: logs.begin(environments), 60) == {0: ("", "")}
    assert "cannot make log files (no answer)" in capfd.readouterr().err
