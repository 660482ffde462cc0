"""The folder for the jobs' records, if somebody else has taken its name."""

import os

import pytest

from adjourn._launch import registry


@pytest.mark.parametrize("kind", ["folder", "open folder", "file", "link", "broken link"])
def test_jobs_start_and_are_found_beside_what_has_the_name(tmp_path, monkeypatch, kind):
    usual, bait = tmp_path / "adjourn-0", tmp_path / "bait"
    monkeypatch.delenv("ADJOURN_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(registry, "_usual_root", lambda: str(usual))
    monkeypatch.setattr(registry, "_held", [])
    decoys = [tmp_path / "adjourn-0.0", tmp_path / "adjourn-0.00"]
    (bait / "job").mkdir(parents=True)
    bait.chmod(0o700)
    decoys[0].symlink_to(bait)
    if kind == "file":
        usual.touch(0o600)
    elif "link" in kind:
        usual.symlink_to(bait if kind == "link" else tmp_path / "missing")
    elif kind == "open folder":
        usual.mkdir()
        usual.chmod(0o777)
    elif os.getuid():
        pytest.skip("a second user needs root")
    else:
        for folder in usual, decoys[1]:
            (folder / "job").mkdir(parents=True)
            folder.chmod(0o700)
            os.chown(folder, 12345, 12345)
    before = set(tmp_path.rglob("*"))

    jobs = [registry.create(), registry.create()]
    (new,) = set(tmp_path.iterdir()) - before
    assert new.stat().st_mode & 0o077 == 0
    assert set(tmp_path.rglob("*")) == {*before, new, *new.rglob("*")}
    assert registry.folders() == sorted(jobs)

    usual.rename(tmp_path / "given up")
    jobs.append(registry.create())
    assert registry.folders() == sorted(jobs) and all(map(registry.read, jobs))
    for descriptor in registry._held:
        os.close(descriptor)
