"""What released versions have stored."""

import json
import shutil

from harness import TESTS

from adjourn._launch import registry
from adjourn._model import codec, report
from adjourn._model.cause import Cause
from adjourn._os.processes import Process
from adjourn._report import story


def test_job_record_1(tmp_path):
    shutil.copy(TESTS / "formats" / "job-record-1.json", tmp_path / "job.json")
    record = registry.read(tmp_path)
    assert (record.format, record.launcher) == (1, Process(6284, 560106))
    assert record.command[-1] == "train.py" and registry.read_standbys(tmp_path) == []


def test_event_log_1():
    with story.of_file(TESTS / "formats" / "events-1.jsonl") as told:
        assert (told.notes, told.outcome, told.attempts, len(told.stragglers)) == ([], "ok", 4, 1)
        assert [failure.cause.kind for failure in told.failures] == ["signal", "stall", "signal"]
        assert all(told.seconds_by_phase.values())


def test_report_1():
    stored = json.loads((TESTS / "formats" / "report-1.json").read_text())
    causes = [codec.decode(Cause, json.dumps(entry["cause"])) for entry in stored["attempts"]]
    written = report.report([report.AttemptResult(cause) for cause in causes])
    assert json.loads(json.dumps(written)) == stored
