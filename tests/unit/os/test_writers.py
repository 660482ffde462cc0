import os

from adjourn._os import clock
from adjourn._os.writers import CleanUpAllowance, Writers


def write(file):
    os.utime(file.fileno(), ns=(0, os.fstat(file.fileno()).st_mtime_ns + 1))


def test_a_save_counts_and_a_log_does_not(tmp_path, monkeypatch):
    def names():
        return sorted(os.path.basename(p) for p in writers.paths() if p.startswith(str(tmp_path)))

    with open(tmp_path / "log", "a") as log, open(tmp_path / "older", "w") as older:
        writers = Writers()
        with open(tmp_path / "newer", "w"), open(tmp_path / "log"):
            assert names() == ["newer"]
            write(log), write(older)
            assert names() == ["newer", "older"]
            later = clock.now() + 11
            monkeypatch.setattr(clock, "now", lambda: later)
            assert names() == ["newer"]
        assert names() == []


def test_a_save_extends_the_clean_up_to_ten_minutes_and_no_further(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(clock, "now", lambda: now)
    allowance = CleanUpAllowance()
    with open(tmp_path / "last.pt", "w"):
        allowance.update()
        assert allowance.due == 10
        allowance.begin()
        while now < allowance.due:
            now += 1
            allowance.update()
    assert now == 600
