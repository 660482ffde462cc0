"""Which rank this process is and where the others are, from arguments and the environment."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlparse

from adjourn._model.cause import AdjournError
from adjourn._os.network import LOOPBACK

_PORTS = range(20000, 29000)  # below the kernel's ephemeral ports, and torch's defaults
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps have numbers above this
# rank, size, local rank, local size
_MPI_NAMES = (
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_MPI_JOB_NAMES = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    scheme: str  # of the init method; empty if a store was given
    host: str | None
    port: int | None


def first_host(hosts: str) -> str:
    """`gpu007` for Slurm's `gpu[007-010,015],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0].strip()


def _is_slurm_step(given: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is one process."""
    if "SLURM_PROCID" not in given:
        return False
    step = given.get("SLURM_STEP_ID", "0")
    plain = "SLURM_NTASKS" in given and given.get("ENVIRONMENT") != "BATCH"
    return (
        (plain or "SLURM_STEP_NUM_TASKS" in given) and step.isdigit() and int(step) < _SPECIAL_STEPS
    )


def from_scheduler(given: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables, as far as mpirun's or srun's tell them."""
    if given.get("RANK"):
        return {}
    hosts = (
        given.get("SLURM_STEP_NODELIST")
        or given.get("SLURM_JOB_NODELIST")
        or given.get("SLURM_NODELIST", "")
    )
    for rank, size, local_rank, local_size in _MPI_NAMES:
        if rank in given and size in given:
            found = [given[rank], given[size], given.get(local_rank) or given.get("SLURM_LOCALID")]
            one_machine = given.get(local_size) == given[size]
            hosts = given.get(
                "SLURM_JOB_NODELIST", hosts
            )  # the step is mpirun's, without its own node
            break
    else:
        if not _is_slurm_step(given):
            return {}
        tasks = given.get("SLURM_STEP_NUM_TASKS") or given["SLURM_NTASKS"]
        found = [given["SLURM_PROCID"], tasks, given.get("SLURM_LOCALID")]
        one_machine = given.get("SLURM_STEP_NUM_NODES") == "1"
    # All ranks must come to the same port, and under mpirun only some have a Slurm step.
    job = next((given[name] for name in _MPI_JOB_NAMES if name in given), None)
    job = job or f"{given.get('SLURM_JOB_ID')}.{given.get('SLURM_STEP_ID')}"
    port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    found += [LOOPBACK if one_machine else first_host(hosts), str(port)]
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
    return {
        name: value
        for name, value in zip(names, found, strict=True)
        if value and not given.get(name)
    }


def _number(name: str, value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        raise AdjournError(f"{name} must be a whole number, not {value!r}.") from None


def _from(environment: Mapping[str, str], name: str) -> int | None:
    return _number(name, environment[name]) if environment.get(name) else None


def locate(arguments: Mapping[str, Any], environment: Mapping[str, str]) -> RankInfo:
    if scheduled := from_scheduler(environment):
        environment = {**environment, **scheduled}
    url = urlparse(arguments.get("init_method") or "env://")
    query = parse_qs(url.query)

    def given(name: str, variable: str) -> int | None:
        if arguments.get(name) not in (None, -1):
            return _number(name, arguments[name])
        return _number(name, query[name][0]) if name in query else _from(environment, variable)

    rank, size = given("rank", "RANK"), given("world_size", "WORLD_SIZE")
    if rank is None and size in (None, 1):
        rank, size = 0, 1
    if rank is None or size is None:
        raise AdjournError(
            f"{'RANK' if rank is None else 'WORLD_SIZE'} is not set, though the other is. Start "
            "the script with `adjourn run`, or pass both rank= and world_size=."
        )
    if not 0 <= rank < size:
        raise AdjournError(f"rank {rank} is outside a world of {size}. Ranks count from 0.")
    local_rank = _from(environment, "LOCAL_RANK")
    if url.scheme == "tcp":
        host, port = url.hostname, url.port
    else:
        host, port = environment.get("MASTER_ADDR"), _from(environment, "MASTER_PORT")
    scheme = "" if arguments.get("store") is not None else url.scheme
    return RankInfo(rank, size, rank if local_rank is None else local_rank, scheme, host, port)
