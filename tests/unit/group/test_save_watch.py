"""Which lines between an `open` and a `close` count as the middle of a save."""

import runpy
import sys

import pytest

from adjourn._group.saves import SaveWatch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="open files are read from /proc")

SAVING = [
    "file = open('last', 'w')\nlook()\nfile.close()",
    "file = open('last', 'w')\ntry:\n    look()\nfinally:\n    file.close()",
    "file = open('last', 'w')\nother = open('other', 'w')\nother.close()\nlook()\nfile.close()",
    "import io\nraw = open('last', 'wb')\ntext = io.TextIOWrapper(raw)\nlook()\ntext.close()",
    "class job: pass\njob.file = open('last', 'w')\nlook()\njob.file.close()",
]
ONLY_A_LOG = [
    "log = open('log', 'w')\nlook()",
    "log = open('log', 'w')\nlook()\nopen('done', 'w').close()",
    "import io\nbar = io.StringIO()\nlog = open('log', 'w')\nlook()\nbar.close()",
    "log = open('log', 'w')\nfile = open('last', 'w')\nfile.close()\nlook()",
    "def step(): pass\nlog = open('log', 'w')\nlook()\nstep()\nlog.close()",
]


@pytest.mark.parametrize("source", SAVING + ONLY_A_LOG)
def test_only_the_closing_of_the_same_file_ends_its_block(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "train.py").write_text(source)
    seen = []

    def look():
        seen.append(SaveWatch().is_saving(sys._getframe(1)))

    names = runpy.run_path(str(script), {"look": look})
    if "log" in names:
        names["log"].close()
    assert seen == [source in SAVING]
