"""Which job and which training gets a folder."""

from dataclasses import replace

import pytest

from adjourn import AdjournError
from adjourn._keep import ownership
from adjourn._keep.ownership import OwnerRecord

FIRST = OwnerRecord(["train.py", "--lr=1"], "fold=0", ["main: keep()"], ["launcher"], step=10)
NEXT = replace(FIRST, launchers=["another"])


@pytest.fixture
def claim(tmp_path):
    """Of a folder that holds the unfinished state of FIRST."""
    ownership.write(str(tmp_path), FIRST)
    (tmp_path / "adjourn-7-15-weights-0.distcp").touch()

    def claim(record, is_unedited=True):
        try:
            return ownership.claim(str(tmp_path), record, lambda calls: is_unedited)
        finally:
            ownership.release(str(tmp_path))

    return claim


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (replace(NEXT, command=["train.py", "--lr=2"]), "`train.py --lr=1`, and this is"),
        (replace(NEXT, step=5), "checkpoint of step 10, and this one has loaded step 5"),
        (replace(NEXT, training="edited"), "that the script no longer has"),
    ],
)
def test_an_unclear_intent_is_refused_until_the_record_is_deleted(claim, tmp_path, record, reason):
    with pytest.raises(AdjournError, match=f"{reason}.*delete .*adjourn.json.*another folder="):
        claim(record, is_unedited=False)
    (tmp_path / ownership.RECORD).unlink()
    assert claim(record) == (str(tmp_path), record, "")


def test_the_same_experiment_goes_on_and_another_fold_gets_its_own_directory(claim, tmp_path):
    assert claim(replace(NEXT, step=12)) == (str(tmp_path), replace(NEXT, step=12), "")
    directory, _, notice = claim(replace(NEXT, training="fold=1"))
    assert directory.startswith(f"{tmp_path}/training-") and "is left alone" in notice


def test_only_its_own_job_finishes_a_folder_and_its_states_then_count_no_more(claim, tmp_path):
    ownership.finish(str(tmp_path), "another")
    assert claim(NEXT)[1].first_run == 0
    ownership.finish(str(tmp_path), "launcher")
    assert claim(replace(NEXT, command=["other.py"]))[1].first_run == 8


def test_a_damaged_record_is_named(claim, tmp_path):
    (tmp_path / ownership.RECORD).write_text("{")
    with pytest.raises(AdjournError, match=r"adjourn\.json is damaged"):
        claim(NEXT)
