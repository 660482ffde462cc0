"""Who may read the files and folders that adjourn creates, or replaces."""

import os
import struct

import pytest

from adjourn._keep import undo
from adjourn._os import files

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


def let_one_user_read(path, kind):
    """Does what `setfacl -m u::rwx,u:ME:r,g::-,o::r` does, with `-d` for a default ACL."""
    entries = (1, 7, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 4, -1)
    data = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(path, kind, data)
    except OSError:
        pytest.skip("this file system has no ACLs")
    return data


def create_each(folder):
    files.write_output(str(folder / "report"), "text")
    files.append_line(str(folder / "log"), "line")
    files.make_private_folder(f"{folder}/kept/")
    files.write_atomically(str(folder / "kept" / "record"), "text")
    return [mode(folder / name) for name in ("report", "log", "kept/record", "kept")]


@pytest.mark.parametrize(
    ("around", "umask", "file", "folder"),
    [
        (0o775, 0o002, 0o600, 0o700),
        (0o2711, 0o002, 0o600, 0o700),
        (0o2775, 0o002, 0o660, 0o770),
        (0o2775, 0o022, 0o640, 0o750),
        (0o2775, 0o077, 0o600, 0o700),
    ],
)
def test_only_a_setgid_folder_shares_and_never_with_others(tmp_path, around, umask, file, folder):
    tmp_path.chmod(around)
    os.umask(umask)
    assert create_each(tmp_path) == [file, file, file, folder]


def test_a_default_acl_shares_too(tmp_path):
    let_one_user_read(tmp_path, DEFAULT_ACL)
    assert create_each(tmp_path) == [0o640, 0o640, 0o640, 0o740]


def test_what_exists_keeps_its_mode(tmp_path):
    create_each(tmp_path)
    modes = {"report": 0o664, "log": 0o644, "kept/record": 0o400, "kept": 0o755}
    for name, wanted in modes.items():
        (tmp_path / name).chmod(wanted)
    assert create_each(tmp_path) == [*modes.values()]


def test_missing_parents_follow_the_umask(tmp_path):
    files.make_private_folder(str(tmp_path / "results" / "kept"))
    assert (mode(tmp_path / "results"), mode(tmp_path / "results" / "kept")) == (0o755, 0o700)


def test_a_file_that_is_set_aside_stays_hidden_from_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoint").touch()
    undo._set_aside(str(tmp_path / "checkpoint"), "aside", lambda link: None)
    assert mode(tmp_path / "aside") == 0o700


def test_a_draft_has_the_acl_of_what_it_replaces_and_not_its_folders(tmp_path):
    plain, special = tmp_path / "plain", tmp_path / "special"
    plain.touch(0o640)
    special.touch()
    acl = let_one_user_read(special, ACL)
    let_one_user_read(tmp_path, DEFAULT_ACL)
    with files.open_draft(tmp_path / "1", plain), files.open_draft(tmp_path / "2", special):
        assert mode(tmp_path / "1") == 0o640 and ACL not in os.listxattr(tmp_path / "1")
        assert os.getxattr(tmp_path / "2", ACL) == acl


def test_a_file_keeps_its_group_or_gives_no_other_its_rights(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "report").touch()
    path.chmod(0o664)
    group = max({*os.getgroups()} - {path.stat().st_gid}, default=12345)
    try:
        os.chown(path, -1, group)
    except OSError:
        pytest.skip("this user has only one group")
    files.write_output(str(path), "text")
    assert (path.stat().st_gid, mode(path)) == (group, 0o664)
    monkeypatch.setattr(os, "fchown", refuse)
    files.write_output(str(path), "text")
    assert mode(path) == 0o644
