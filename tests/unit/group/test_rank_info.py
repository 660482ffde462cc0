"""Rank, size and address from a scheduler's variables."""

import pytest

from adjourn._group.connect.rank_info import first_host, locate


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
