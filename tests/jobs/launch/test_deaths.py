"""Kills for memory and a full /dev/shm are named, and other deaths are not put down to them."""

import subprocess

import pytest

OPEN = "dist.init_process_group('gloo'); dist.barrier()\n"
LOADER = """
class Data(list):
    def __getitem__(self, index): return {}
if rank: list(torch.utils.data.DataLoader(Data([0]), num_workers=1))
dist.barrier()
"""
GREEDY = "len(b'x' * (2 << 30))"


@pytest.fixture
def small_shm():
    """The words that run a command with 16 MiB in a /dev/shm of its own."""
    mount = 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"'
    before = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*before, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return before


@pytest.mark.parametrize(
    ("source", "status", "victim"),
    [(f"rank and {GREEDY}; dist.barrier()", 137, "it"), (LOADER.format(GREEDY), 1, "the worker")],
    ids=["rank", "worker"],
)
def test_a_kill_for_memory(cgroup, run, source, status, victim):
    (cgroup / "memory.limit_in_bytes").write_text("900M")
    before = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]
    job = run.adjourn(OPEN + source, before=before).ends(status)
    job.says(f"The kernel killed {victim}", "host memory ran out")
    job.says("risen to 1, the limit is 900 MiB, the peak was 900")
    assert job.cause["ranks"] == [1]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("number", ["SIGKILL", "SIGBUS", "SIGABRT"])
def test_a_signal_from_elsewhere_gets_no_hint(run, number):
    job = run.adjourn(OPEN + f"rank and os.kill(os.getpid(), signal.{number}); dist.barrier()")
    job.ends(None).says(f"was killed by {number}").never_says("host memory ran out", "Likely cause")


MAPS = "__import__('numpy').memmap('/dev/shm/cache', mode='w+', shape=64 << 20).fill(1)"
UNNAMED = """
from multiprocessing.shared_memory import SharedMemory
if rank: memory = SharedMemory(create=True, size=64 << 20); memory.unlink(); memory.buf[:] = bytes(64 << 20)
dist.barrier()
"""


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "status"),
    [(f"rank and {MAPS}; dist.barrier()", 135), (UNNAMED, 135), (LOADER.format(MAPS), 1)],
    ids=["file", "freed by the death", "worker"],
)
def test_a_full_dev_shm(small_shm, run, source, status):
    job = run.adjourn(OPEN + source, before=small_shm).ends(status)
    job.says("Likely cause: /dev/shm", "16 MiB")
    assert job.cause["ranks"] == [1]
