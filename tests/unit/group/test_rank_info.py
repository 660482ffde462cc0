"""Rank, size and address from a scheduler's variables."""

import os
import subprocess
import sys

import psutil
import pytest
from harness import until

from adjourn._group.rank_info import first_host, locate
from adjourn._os import processes


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[007-010,015],login1", "gpu007"),
        ("a,b[1-2]", "a"),
        ("r[1-2]n[03,05]-ib", "r1n03-ib"),
        ("solo", "solo"),
    ],
)
def test_slurms_host_lists(hosts, first):
    assert first_host(hosts) == first


def test_the_variables_of_srun_and_mpirun():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "41", "ENVIRONMENT": "BATCH"}
    assert locate({}, batch).size == 1
    step = batch | {
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NUM_TASKS": "6",
        "SLURM_STEP_NODELIST": "n[3-4]",
    }
    place = locate({}, step)
    assert (place.rank, place.size, place.local_rank, place.host) == (5, 6, 1, "n3")
    assert locate({}, step | {"SLURM_STEP_ID": "1"}).port != place.port
    assert locate({}, step | {"RANK": "0", "WORLD_SIZE": "2"}).size == 2
    assert locate({}, step | {"MASTER_PORT": "7"}).port == 7
    place = locate(
        {}, {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    )
    assert (place.rank, place.size, place.host) == (1, 2, "127.0.0.1")


STEP = {
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_JOB_NODELIST": "n[1-4]",
    "SLURM_STEP_NODELIST": "n[3-4]",
}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


def test_srun_with_rank_exported_or_with_pmi2():
    for more in {"RANK": "5", "WORLD_SIZE": "8"}, {"PMI_RANK": "5", "PMI_SIZE": "8"}:
        place = locate({}, STEP | more)
        assert (place.local_rank, place.host) == (1, "n3")
    assert locate({}, STEP | {"RANK": "5", "WORLD_SIZE": "16"}).local_rank == 5


@pytest.mark.parametrize(("command", "size"), [(["sh"], 1), (["sh", "-c", "read line"], 8)])
def test_a_command_typed_into_sruns_shell_is_alone(command, size):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        until(lambda: psutil.Process(task.pid).cmdline() == command, "the shell")
        terminal = {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)}
        assert locate({}, STEP | terminal).size == size


def test_an_mpich_job_is_known_by_its_proxy(monkeypatch):
    def port(proxy, **more):
        monkeypatch.setattr(
            processes, "setter_of", lambda name: proxy and processes.Ancestor(*proxy)
        )
        return locate({}, MPICH | more).port

    first, second = (["proxy", "--control-port", f"n1:{number}"] for number in (40001, 40002))
    assert port((7, first)) == port((8, first), MPI_LOCALNRANKS="1") != port((7, second))
    assert port((7, ["proxy"])) != port((8, ["proxy"]))
    assert port((7, ["proxy"]), MPI_LOCALNRANKS="1") is port(None) is None


def test_the_proxy_is_found_above_a_wrapper():
    source = "from adjourn._os import processes; print(processes.setter_of('PMI_RANK').pid)"
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, source]
    found = subprocess.check_output(command, env=os.environ | MPICH, timeout=60)
    assert int(found) == os.getpid()
