"""What released versions have stored."""

import json
import shutil

from harness import TESTS

from adjourn._launch import registry
from adjourn._model import codec, report
from adjourn._model.cause import Cause
from adjourn._os.processes import Process


def test_job_record_1(tmp_path):
    shutil.copy(TESTS / "formats" / "job-record-1.json", tmp_path / "job.json")
    record = registry.read(tmp_path)
    assert (record.format, record.launcher) == (1, Process(6284, 560106))
    assert record.command[-1] == "train.py" and registry.read_standbys(tmp_path) == []


def test_report_1():
    stored = json.loads((TESTS / "formats" / "report-1.json").read_text())
    causes = [codec.decode(Cause, json.dumps(entry["cause"])) for entry in stored["attempts"]]
    written = report.report([report.AttemptResult(cause) for cause in causes])
    assert json.loads(json.dumps(written)) == stored
