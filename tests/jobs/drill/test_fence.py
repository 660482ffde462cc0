"""The job of a drill cannot change the user's files, behind either fence and as any user."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import SECONDS

from adjourn._drill import fence, scratch

OTHER_USER, OTHER_GROUP = 4141, 4242
WRITER = """
import os, shutil, sys
def attempt(name, action):
    try:
        action()
        print(name, "worked")
    except OSError:
        print(name, "refused")
def overwrite(path):
    with open(path, "w") as file:
        file.write("new")
    assert open(path).read() == "new"
other = sys.argv[1]
print("log:", open("log").read(), "data:", open("../other/data").read())
attempt("append", lambda: open("log", "a").write("+"))
attempt("relative", lambda: overwrite("out/last.pt"))
attempt("rename", lambda: (overwrite("out/tmp"), os.replace("out/tmp", "out/last.pt")))
attempt("folder", lambda: os.makedirs("runs/1", exist_ok=True))
attempt("remove", lambda: os.path.exists("old") and shutil.rmtree("old"))
attempt("absolute", lambda: overwrite(other + "/absolute"))
attempt("link", lambda: overwrite("link/linked"))
attempt("large", lambda: overwrite("large.pt"))
attempt("truncate", lambda: os.truncate(other + "/long", 0))
"""


def contents(top):
    found = {path: path.lstat() for path in top.rglob("*")}
    return {p: (s.st_mode, s.st_mtime_ns, p.is_file() and p.read_bytes()) for p, s in found.items()}


class Home:
    """A user's files, with a name that would split an overlay's options."""

    def __init__(self, top, user):
        self.user, self.scratch, self.files = user, top / "scratch", top / "a, b:c"
        self.work, self.other = self.files / "work", self.files / "other"
        for name in "work/out/last.pt", "work/old/x", "work/log", "other/data", "other/long":
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
            (self.files / name).write_text("old")
        (self.work / "large.pt").write_bytes(bytes(2 << 20))
        (self.work / "link").symlink_to(self.other)
        scratch.renew(self.scratch)
        self.fence = shutil.copy(fence.__file__, top)
        for path in [top, *top.rglob("*")] if user else ():
            os.chown(path, user, user, follow_symlinks=False)

    def run(self, kind, source, *arguments):
        python = "/usr/bin/python3" if self.user else sys.executable
        command = python, "-I", "-S", self.fence, kind, self.scratch, python, "-c", source
        ids = {"user": self.user, "group": self.user, "extra_groups": [OTHER_GROUP]}
        done = subprocess.run(
            [*command, *arguments],
            cwd=self.work,
            capture_output=True,
            text=True,
            timeout=SECONDS,
            **(ids if self.user else {}),
        )
        if done.returncode and not done.stdout and done.stderr.count("\n") == 1:
            pytest.skip(f"this machine has no such fence: {done.stderr}")
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(params=[None, OTHER_USER], ids=["this user", "another"])
def home(request):
    if request.param and (os.getuid() or not os.path.exists("/usr/bin/python3")):
        pytest.skip("needs root, and a Python that every user can run")
    top = Path(tempfile.mkdtemp(dir="/var/tmp"))  # pytest's folders are private
    yield Home(top, request.param)
    scratch.remove(top)
    assert not top.exists()


def refused(output):
    return {line.split()[0] for line in output.splitlines() if line.endswith("refused")}


@pytest.mark.parametrize("kind", [fence.LAYERS, fence.COPY])
def test_no_write_reaches_the_real_files_and_a_new_start_sees_them_all(home, kind):
    before = contents(home.files)
    first, second = (home.run(kind, WRITER, home.other) for _ in range(2))
    assert contents(home.files) == before
    assert "log: old data: old" in first and "log: old+ data: old" in second
    outside = {"absolute", "link", "large", "truncate"}
    assert refused(first) == refused(second) == (outside if kind == fence.COPY else set())


def test_a_folder_of_a_project_group_can_be_written(home):
    for path in (home.files, home.work / "out") if home.user else ():
        os.chown(path, 0, OTHER_GROUP)
        path.chmod(0o2775)
    before = contents(home.files)
    assert "relative worked" in (output := home.run(fence.LAYERS, WRITER, home.other))
    assert not refused(output) and contents(home.files) == before


def test_shared_memory_and_sockets_work_and_its_files_stay(home):
    with (
        tempfile.NamedTemporaryFile("w+", dir="/dev/shm", prefix="torch_") as shared,
        socket.socket(socket.AF_UNIX) as service,
    ):
        print("old", file=shared, flush=True)
        os.chown(shared.name, home.user or -1, home.user or -1)
        service.bind(address := str(home.scratch.parent / "service"))
        os.chmod(address, 0o777)
        service.listen()
        source = f"""if True:
            import multiprocessing, socket
            socket.socket(socket.AF_UNIX).connect({address!r})
            multiprocessing.Lock()
            print(open({shared.name!r}).read(), open({shared.name!r}, "w").write("new"))
        """
        assert home.run(fence.LAYERS, source).split() == ["old", "3"]
        assert Path(shared.name).read_text() == "old\n"


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_a_working_folder_with_a_volume_mounted_in_it(home):
    """As in a container. The shell reads the real files afterwards."""
    shell = 'mount -t tmpfs tmpfs out && echo old > out/last.pt && {user} "$@" && cat out/* log'
    user = f"chown -R {OTHER_USER}:{OTHER_USER} out && setpriv --reuid={OTHER_USER} --regid={OTHER_USER} --clear-groups"
    before = "unshare", "-m", "sh", "-c", shell.format(user=user if home.user else ""), "sh"
    python = "/usr/bin/python3" if home.user else sys.executable
    command = *before, python, home.fence, fence.LAYERS, home.scratch, python, "-c", WRITER
    done = subprocess.run(
        [*command, home.other], cwd=home.work, capture_output=True, text=True, timeout=SECONDS
    )
    assert done.returncode == 0 and done.stdout.endswith("\nold\nold"), done.stderr
    assert refused(done.stdout) == {"remove", "large"} and (home.work / "old").exists()
