"""`adjourn status` and `adjourn reap`."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
from harness import is_alive, until

from adjourn._os.processes import Process

WAITING = """
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    say("READY")
    if rank == 3:
        import ctypes; ctypes.PyDLL(None).read(os.open("gate", os.O_RDWR), ctypes.create_string_buffer(1), 1)
    while rank == 0 and not os.path.exists("go"):
        time.sleep(0.01)
    dist.barrier()
"""

FAKE_NVML = """
#include <stdlib.h>
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu, compute; } usage;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, usage *out) {
    if (!out) return *count = 2, 7;
    out[0] = (usage){1, 1}; out[1] = (usage){atoi(getenv("GPU_PID")), 3ULL << 30}; *count = 2; return 0;
}
"""


def ask(run, *arguments, status=0, **options):
    return run.command(*arguments, **options).ends(status)


def test_looking_into_a_live_job(run):
    subprocess.run(["mkfifo", run.folder / "gate"], check=True)
    job = run.adjourn(WAITING, ranks=4).wait_for("READY", 4)
    pid = job.process.pid

    def states():
        return [
            row["state"][:9]
            for row in json.loads(ask(run, "status", pid, "--json").output)["ranks"]
        ]

    until(lambda: states() == ["running", "waiting", "waiting", "no answer"], "the ranks to settle")
    shown = ask(run, "status", pid).says("ranks 1-2: waiting for", "in barrier at train.py:9")
    shown.says("last collective: barrier #2", "rank 3: no answer", "train.py:6 in <module>")
    ask(run, "status").says(f"job {pid}: running", "train.py")
    ask(run, "reap").says("Nothing is left over")
    ask(run, "status", 1, status=2).says("not the launcher")
    (folder,) = (run.folder / "jobs").iterdir()
    assert all(
        path.stat().st_mode & 0o077 == 0
        for path in [folder, folder / "control", folder / "job.json"]
    )
    (run.folder / "go").touch()
    (run.folder / "gate").write_text("x")
    job.ends(0)
    ask(run, "status").says("No jobs")


@pytest.fixture
def dead_job(run):
    """A job whose launcher and keeper were both killed, and the processes that it left."""
    run.start_method = "forkserver"
    job = run.adjourn(
        """
        import subprocess
        subprocess.Popen(["sh", "-c", "env -u ADJOURN_JOB sleep 600; true"], start_new_session=True)
        if os.fork() == 0:
            os.setsid()
        say("READY")
        time.sleep(600)
        """,
        ranks=1,
    ).wait_for("READY", 2)
    until(lambda: any(process.name() == "sleep" for process in job.processes()), "the grandchild")
    launcher = psutil.Process(job.process.pid)
    (keeper,) = launcher.children()
    (server,) = keeper.children()
    for process in keeper, server:
        process.suspend()
    for process in launcher, keeper, server:
        process.kill()
    job.process.wait(60)
    until(lambda: len(job.processes()) == 3, "the rank to end itself")
    return job


@pytest.mark.slow
def test_leftovers_are_listed_and_reaped(run, dead_job):
    left = dead_job.processes()
    (listed,) = json.loads(ask(run, "status", "--json").output)["leftovers"]
    assert {row["pid"] for row in listed["processes"]} == {process.pid for process in left}
    ask(run, "reap", "--dry-run").says(*(f"would end {process.pid}" for process in left))
    assert all(map(is_alive, left))
    ask(run, "reap").says(*(f"ended {process.pid}" for process in left))
    assert dead_job.processes() == list((run.folder / "jobs").iterdir()) == []


@pytest.mark.slow
def test_a_reused_pid_and_a_corrupt_record_harm_nobody(run, dead_job):
    bystander = run.start("sleep", "600")
    (path,) = (run.folder / "jobs").glob("*/job.json")
    record = json.loads(path.read_text())
    for garbage in "", '{"launcher": [1, 2]}', "[" * 100_000, "\0\xff":
        path.write_text(garbage)
        ask(run, "status").says("unreadable")
        ask(run, "reap").says("unreadable")
        assert len(dead_job.processes()) == 3
    record["launcher"]["pid"] = bystander.process.pid
    path.write_text(json.dumps(record))
    ask(run, "reap")
    Process(bystander.process.pid, record["launcher"]["start"]).send(9)
    assert dead_job.processes() == [] and bystander.process.poll() is None
    bystander.kill_all()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for a stand-in NVML")
def test_gpu_memory_from_a_stand_in_nvml(run, dead_job):
    library = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", run.folder / "libnvidia-ml.so.1"]
    subprocess.run(library, input=FAKE_NVML.encode(), check=True, timeout=60)
    env = {"LD_LIBRARY_PATH": str(run.folder), "GPU_PID": str(dead_job.processes()[0].pid)}
    ask(run, "status", env=env).says("GPU 6144 MiB")
    ask(run, "status", env=env | {"GPU_PID": "1"}).never_says("GPU")
    ask(run, "reap")


def test_a_shared_folder_is_refused_and_torch_is_not_imported(run):
    source = "import sys; from adjourn._cli import main; main(['status']); main(['reap']); assert 'torch' not in sys.modules"
    run.start(sys.executable, "-c", source).ends(0)
    (run.folder / "jobs").chmod(0o777)
    ask(run, "reap", status=2).says("not private")
