"""What a standby may do before its turn. Each library runs here, in pytest's process."""

import contextlib
import fcntl
import http.server
import os
import pickle
import random
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from adjourn._control.variables import Caller
from adjourn._launch.standby import audit, effects
from adjourn._launch.standby.effects import Effects
from adjourn._launch.standby.footprint import Footprint
from adjourn._launch.standby.pause_point import PausePoint

HEAD = (
    "import ctypes, fcntl, glob, logging, os, shutil, socket, sqlite3, subprocess, tempfile\n"
    "import safetensors.torch, torch, urllib.request; from pathlib import Path\n"
)


class Paused(BaseException):
    pass


class Standby:
    """The parts of a standby that judge, around one installed library."""

    def __init__(self, source, above_call=False, avoided=()):
        self.footprint = Footprint("journal")
        self.effects = Effects(self.footprint, above_call, map(os.path.abspath, avoided))
        self.names, self.effect = {"__name__": "lab"}, None
        library = Path("..", "site-packages", "lab.py").resolve()
        library.write_text(HEAD + textwrap.dedent(source))
        code, thread = compile(library.read_text(), library, "exec"), threading.get_ident()
        self.before = contents()

        def on_event(event, arguments, frame):
            is_watched = threading.get_ident() == thread and self.effect is None
            if is_watched and (effect := self.effects.judge(event, arguments, frame)):
                self.effect = effect
                self.at_pause = contents()
                raise Paused

        point = PausePoint((Caller("", 0, 0, 0),), pytest.fail, on_event, bool, pytest.fail)
        with contextlib.suppress(Paused), audit.listening(self.effects.events, on_event):
            point.start()
            try:
                exec(code, self.names)
            finally:
                point.stop()
        self.footprint.record_pause()
        self.unfinished = self.effects.unfinished()

    def changed(self):
        return [os.path.relpath(path) for path in self.footprint.changed(installed_too=True)]


def contents():
    found = {path: path.lstat() for path in Path().rglob("*")}
    return {path: (each.st_mode, each.st_size, each.st_mtime_ns) for path, each in found.items()}


@pytest.fixture(autouse=True)
def job_folder(tmp_path, monkeypatch):
    for name in "site-packages", "tmp", "job/runs/1":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(effects, "_LOCK_SECONDS", 0.1)
    for name in "log", "runs/1/log":
        Path(name).write_text("step 1\n")
    Path("cache.lock").touch()
    os.symlink("runs/1", "latest")
    save(1)


def save(step):
    torch.save(step, "last.pt")
    safetensors.torch.save_file({"step": torch.tensor(step)}, "last.safetensors")


NEVER = {
    "open('log', 'w')": "writes to log",
    "open('log', 'a')": "writes to log",
    "open('log', 'r+b')": "writes to log",
    "Path('latest/log').write_text('')": "writes to latest/log",
    "logging.FileHandler('log')": "writes to log",
    "os.open('log', os.O_WRONLY, dir_fd=os.open('runs/1', os.O_RDONLY))": "writes to runs/1/log",
    "shutil.copy('last.pt', 'log')": "writes to log",
    "sqlite3.connect('log')": "writes to log",
    "torch.save(1, 'last.pt')": "writes to last.pt",
    "safetensors.torch.save_file({}, Path('last.safetensors'))": "writes to last.safetensors",
    "os.truncate('log', 0)": "truncates log",
    "os.remove('log')": "removes log",
    "os.remove('cache.lock')": "removes cache.lock",
    "Path('latest').unlink()": "removes latest",
    "shutil.rmtree('runs')": "removes runs/1/log",
    "os.rename('log', 'log.1')": "moves log",
    "os.replace(tempfile.mkstemp()[1], 'log')": "replaces log",
    "Path('log').touch()": "changes log",
    "os.chmod('log', 0)": "changes log",
    "fcntl.lockf(open('log'), fcntl.LOCK_SH)": "locks log",
    "socket.socket().bind(('127.0.0.1', 9))": "binds port 9",
    "socket.socket(socket.AF_UNIX).bind('control')": "binds the socket 'control'",
    "socket.create_connection(('127.0.0.1', 9))": "connects to port 9",
    "socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', 9))": "connects to port 9",
    "urllib.request.urlopen('http://127.0.0.1:9', b'data')": "sends a POST request",
    "subprocess.run(['rm', 'log'])": "runs rm",
    "os.system('rm log')": "runs rm",
    "import multiprocessing.util as u; u.spawnv_passfds(b'rm', [b'rm', b'log'], [])": "runs rm",
    "ctypes.CDLL(None).unlink(b'log')": "calls the C library's unlink",
    "os.kill(os.getppid(), 18)": f"signals process {os.getppid()}",
}
ONLY_ABOVE_THE_CALL = {
    "open('new', 'w').close()": "creates new",
    "torch.save(1, 'new')": "creates new",
    "os.makedirs('runs/2')": "creates runs/2",
    "os.symlink('log', 'new')": "creates new",
    "os.mkfifo('new')": "creates new",
    "Path('draft').write_text('a'); os.replace('draft', 'new'); open('new', 'a')": "creates draft",
    "os.mkdir('a'); open('a/b', 'w'); os.rename('a', 'c'); open('c/b', 'w')": "creates a",
    "with open('cache.lock') as f: fcntl.flock(f, fcntl.LOCK_EX)": "locks cache.lock",
    "import filelock\nwith filelock.FileLock('cache.lock'): pass": "writes to cache.lock",
}
ALWAYS = [
    "Path('log').read_text(); torch.load('last.pt')",
    "os.makedirs('runs/1', exist_ok=True); Path('runs').mkdir(exist_ok=True)",
    "Path('nothing').unlink(missing_ok=True)",
    "open(os.devnull, 'w'); sqlite3.connect(':memory:')",
    "tempfile.TemporaryFile(); tempfile.NamedTemporaryFile('w').write('a')",
    "Path(tempfile.mkdtemp(), 'a').write_text('a')",
    "socket.socket().bind(('127.0.0.1', 0))",
    "import ctypes.util; assert ctypes.util.find_library('c')",
    "os.kill(os.getppid(), 0)",
]


@pytest.mark.parametrize("above_call", [False, True])
@pytest.mark.parametrize("source", NEVER)
def test_it_pauses_before_the_job_could_notice(source, above_call):
    standby = Standby(source, above_call)
    assert (standby.effect, standby.at_pause) == (NEVER[source], standby.before)


@pytest.mark.parametrize("source", ONLY_ABOVE_THE_CALL)
def test_only_the_set_up_may_make_files_and_take_locks_and_it_leaves_none_behind(source):
    standby = Standby(source)
    assert (standby.effect, standby.at_pause) == (ONLY_ABOVE_THE_CALL[source], standby.before)
    standby = Standby(source, above_call=True)
    assert (standby.effect, standby.unfinished, standby.changed()) == (None, [], [])
    standby.footprint.undo()
    assert contents().keys() == standby.before.keys()


@pytest.mark.parametrize("source", ALWAYS)
def test_it_gets_past_what_nobody_can_notice(source):
    standby = Standby(source)
    assert (standby.effect, standby.changed(), contents()) == (None, [], standby.before)
    standby.footprint.undo()
    assert os.listdir(tempfile.gettempdir()) == []


def test_a_file_that_the_job_has_written_to_is_no_longer_the_standbys():
    standby = Standby("Path('results').write_text('none yet')", above_call=True)
    Path("results").write_text("a week of work")
    assert standby.changed() == ["results"]
    standby.footprint.undo()
    assert Path("results").read_text() == "a week of work"


def test_it_neither_sees_the_jobs_lock_nor_waits_with_one():
    source = "lock = open('cache.lock', 'a'); fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open("cache.lock") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert Standby(source, above_call=True).effect == "locks cache.lock"
    standby = Standby(source, above_call=True)
    assert (standby.effect, standby.unfinished) == (None, [os.path.abspath("cache.lock")])
    assert Standby(source, True, avoided=["cache.lock"]).effect == "writes to cache.lock"


def test_a_lock_in_the_temporary_folder_is_shared_unless_its_name_is_random():
    source = "lock = open({}, 'a'); fcntl.flock(lock, fcntl.LOCK_EX)"
    shared = os.path.join(tempfile.gettempdir(), "job.lock")
    assert Standby(source.format(repr(shared)), above_call=True).unfinished == [shared]
    assert Standby(source.format("tempfile.mkstemp()[1]")).unfinished == []


def test_the_set_up_may_download_but_not_wait_in_the_middle_of_that():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        Path("data").write_bytes(bytes(50_000))
        url, port = f"http://127.0.0.1:{server.server_port}/data", f"port {server.server_port}"
        assert Standby(f"urllib.request.urlopen('{url}')").effect == f"connects to {port}"
        for source, unfinished in [
            (f"urllib.request.urlretrieve('{url}', 'new')", []),
            (f"import select; answer = urllib.request.urlopen('{url}'); select.select([answer], [], [], 60)", [port]),
        ]:  # fmt: skip
            (thread := threading.Thread(target=server.handle_request, daemon=True)).start()
            standby = Standby(source, above_call=True)
            assert (standby.effect, standby.unfinished) == (None, unfinished)
            thread.join(60)
    assert os.path.getsize("new") == 50_000


def relink():
    os.remove("latest")
    os.symlink("runs", "latest")


CHANGES = {
    "log": lambda: Path("log").write_text("step 2\n"),
    "last": lambda: save(2),
    "new": Path("runs/2").mkdir,
    "link": relink,
}
READS = {
    "Path('log').read_text()": "log",
    "os.path.getsize('log')": "log",
    "max(os.scandir(), key=lambda entry: entry.stat().st_mtime)": "log last new link",
    "torch.load('last.pt')": "last",
    "safetensors.torch.load_file('last.safetensors')": "last",
    "with safetensors.safe_open('last.safetensors', 'pt') as f:\n    f.keys()\ndel f": "last",
    "os.path.exists('runs/2')": "new",
    "Path('runs/2').is_dir()": "new",
    "os.access('runs/2', os.R_OK)": "new",
    "try: open('runs/2/log')\nexcept FileNotFoundError: os.path.isdir('runs/2')": "new",
    "glob.glob('runs/*')": "new",
    "list(Path('runs').iterdir())": "new",
    "list(os.walk('runs'))": "new",
    "os.path.getmtime('runs')": "new",
    "os.readlink('latest')": "link",
    "Path('latest').resolve()": "link",
    "open('latest/log').close()": "link",
    "os.path.isdir('runs'), os.path.exists('cache.lock'), open('/proc/stat').read()": "",
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("source", READS)
def test_it_is_unfit_just_when_what_it_has_relied_on_has_changed(source, change):
    os.utime("runs", (0, 0))
    standby = Standby(source)
    assert (standby.effect, standby.changed()) == (None, [])
    CHANGES[change]()
    assert bool(standby.changed()) == (change in READS[source].split())


@pytest.mark.parametrize("seed", range(5))
def test_a_standby_that_avoids_what_has_changed_pauses_at_the_first_such_read(seed):
    rng = random.Random(seed)
    names = [f"file{number}" for number in range(8)]
    source = "read = []\n" + "".join(f"read.append(os.path.exists('{n}'))\n" for n in names)
    first, made = Standby(source), sorted(rng.sample(names, rng.randint(1, 4)))
    for name in made:
        Path(name).touch()
    second = Standby(source, avoided=first.changed())
    assert second.effect == f"depends on {made[0]}, which changes while the job runs"
    assert (len(second.names["read"]), second.changed()) == (names.index(made[0]), [])


def test_the_rank_is_left_with_functions_that_behave_as_before():
    original = os.stat
    source = "from os import stat\nclass Folder:\n    stat = stat\nknown = stat in os.supports_fd"
    names = Standby(source).names
    assert os.stat is original and sys.gettrace() is None and names["known"]
    for function in names["Folder"]().stat, pickle.loads(pickle.dumps(names["stat"])):
        assert function("log") == os.stat("log")
