"""Works out which rank this process is and where its store is, from arguments and the environment.

The arguments of init come first, then torchrun's variables, and then those of mpirun or srun. Those
two name no port, so one is derived from the scheduler's name for the job, which all ranks share.
`locate` is called on the thread that opens a group. It changes nothing, and imports no torch.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

from adjourn._model.cause import AdjournError
from adjourn._os import processes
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
_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
_MPI_JOB_NAMES = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME"


@dataclass(frozen=True)
class RankInfo:
    """This process's numbers in a group, and the address at which the group meets."""

    rank: int
    size: int
    local_rank: int
    scheme: str  # of the init method; empty if a store was given
    host: str | None
    port: int | None
    job: str = ""  # the scheduler's name for the job, if the port is derived from it


class _SchedulerTask(NamedTuple):
    """What mpirun or srun says of this process."""

    rank: str
    size: str
    local_rank: str | None
    host: str  # of rank 0, or empty
    job: str | None


def first_host(hosts: str) -> str:
    """Returns the first host of a Slurm list: `gpu007` for `gpu[007-010,015],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0].strip()


def _is_slurm_step(given: Mapping[str, str]) -> bool:
    """Whether srun has started this process as one task of a step.

    A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is a single process.
    """
    if "SLURM_PROCID" not in given:
        return False
    step = given.get("SLURM_STEP_ID", "0")
    plain = "SLURM_NTASKS" in given and given.get("ENVIRONMENT") != "BATCH"
    return (
        (plain or "SLURM_STEP_NUM_TASKS" in given) and step.isdigit() and int(step) < _SPECIAL_STEPS
    )


def _slurm_job(given: Mapping[str, str]) -> str:
    return f"{given.get('SLURM_JOB_ID')}.{given.get('SLURM_STEP_ID')}"


def _slurm_host(given: Mapping[str, str], *preferred: str) -> str:
    names = *preferred, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"
    return first_host(next((given[name] for name in names if given.get(name)), ""))


def _mpi_job(given: Mapping[str, str], rank_variable: str, one_machine: bool) -> str | None:
    """Returns a name that is the same on all ranks of this MPI job, and different in any other.

    MPICH has no variable for it, so there it comes from the proxy process that started this rank.
    """
    if name := next((given[name] for name in _MPI_JOB_NAMES if given.get(name)), None):
        return name
    if proxy := processes.setter_of(rank_variable):
        if "--control-port" in proxy.command[:-1]:  # where each machine's proxy reaches mpiexec
            return proxy.command[proxy.command.index("--control-port") + 1]
        if one_machine:
            return f"pid {proxy.pid}"
    return _slurm_job(given) if "SLURM_JOB_ID" in given else None


def _mpi_task(given: Mapping[str, str]) -> _SchedulerTask | None:
    for rank, size, local_rank, local_size in _MPI_NAMES:
        if rank not in given or size not in given:
            continue
        if local_rank not in given and _is_slurm_step(given):
            if given["SLURM_PROCID"] == given[rank]:
                return None  # `srun --mpi=pmi2` sets these too
        one_machine = given.get(local_size) == given[size]
        # A step here is mpirun's own, and leaves out the node that mpirun runs on.
        host = LOOPBACK if one_machine else _slurm_host(given, "SLURM_JOB_NODELIST")
        local = given.get(local_rank) or given.get("SLURM_LOCALID")
        return _SchedulerTask(
            given[rank], given[size], local, host, _mpi_job(given, rank, one_machine)
        )
    return None


def _slurm_task(given: Mapping[str, str]) -> _SchedulerTask | None:
    if not _is_slurm_step(given):
        return None
    if "SLURM_PTY_PORT" in given and processes.is_interactive_shell(given.get("SLURM_TASK_PID")):
        return None  # typed into `srun --pty bash`, so the step's other tasks do not run it
    size = given.get("SLURM_STEP_NUM_TASKS") or given["SLURM_NTASKS"]
    host = LOOPBACK if given.get("SLURM_STEP_NUM_NODES") == "1" else _slurm_host(given)
    return _SchedulerTask(
        given["SLURM_PROCID"], size, given.get("SLURM_LOCALID"), host, _slurm_job(given)
    )


def _from_scheduler(given: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Returns values from mpirun or srun for those of torchrun's variables that are unset.

    The job's name comes second, or "" unless the port was derived from it.
    """
    missing = [name for name in _VARIABLES if not given.get(name)]
    task = (_mpi_task(given) or _slurm_task(given)) if missing else None
    if task is None:
        return {}, ""
    if given.get("RANK"):
        if (given["RANK"], given.get("WORLD_SIZE") or task.size) != (task.rank, task.size):
            return {}, ""  # something inside the task has started ranks of its own
    job = task.job if task.job and "MASTER_PORT" in missing else ""
    port = job and str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    found = zip(_VARIABLES, (task.rank, task.size, task.local_rank, task.host, port), strict=True)
    return {name: value for name, value in found if value and name in missing}, job


def _number(name: str, value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        raise AdjournError(f"{name} must be a whole number, not {value!r}.") from None


def _number_from(environment: Mapping[str, str], name: str) -> int | None:
    return _number(name, environment[name]) if environment.get(name) else None


def locate(arguments: Mapping[str, Any], environment: Mapping[str, str]) -> RankInfo:
    """Returns the `RankInfo` for these init arguments. Raises AdjournError for bad ones."""
    scheduled, job = _from_scheduler(environment)
    environment = {**environment, **scheduled}
    url = urlparse(arguments.get("init_method") or "env://")
    query = parse_qs(url.query)

    def given(name: str, variable: str) -> int | None:
        if arguments.get(name) not in (None, -1):
            return _number(name, arguments[name])
        return (
            _number(name, query[name][0]) if name in query else _number_from(environment, variable)
        )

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
    local_rank = _number_from(environment, "LOCAL_RANK")
    if url.scheme == "tcp":
        host, port = url.hostname, url.port
    else:
        host, port = environment.get("MASTER_ADDR"), _number_from(environment, "MASTER_PORT")
    scheme = "" if arguments.get("store") is not None else url.scheme
    local_rank = rank if local_rank is None else local_rank
    return RankInfo(rank, size, local_rank, scheme, host, port, job if scheme == "env" else "")


def locate_if_valid(
    arguments: Mapping[str, Any], environment: Mapping[str, str]
) -> RankInfo | None:
    """Returns what `locate` does, or None for bad arguments, which init itself will report."""
    try:
        return locate(arguments, environment)
    except (AdjournError, ValueError):
        return None
