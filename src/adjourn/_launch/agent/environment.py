"""Builds a rank's environment variables in the launcher: torchrun's, and a few of adjourn's."""

import os
import signal
from collections.abc import Mapping
from dataclasses import replace

from adjourn._control import variables
from adjourn._launch.config import Job, Rendezvous
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import codec
from adjourn._model.cause import UsageError
from adjourn._os import network

# A standby is started before these variables are final. The first two change if node 0 does.
OF_NODE_0 = "MASTER_ADDR", "MASTER_PORT"
UNKNOWN_TO_SPARE = (
    *OF_NODE_0,
    *("RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"),
)


def _is_on_one_machine(options: Rendezvous) -> bool:
    """Returns whether all of the job's ranks are certain to run on this machine."""
    if options.max_nodes == 1:
        return not options.host or network.is_loopback(options.host)
    # At `localhost` we listen on every interface, and the other nodes may be anywhere.
    return network.is_loopback_address(options.host or "")


def for_job(job: Job, several: bool, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that are the same for all ranks, and must be set before torch's import.

    `several` says that this node may have more than one rank. A default is left out if the
    environment `given` sets that variable.
    """
    defaults = {"OMP_NUM_THREADS": "1"} if several else {}
    if "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in given:
        defaults |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "ADJOURN_NCCL_DEFAULT": "1"}
    if _is_on_one_machine(job.rendezvous) and "GLOO_SOCKET_IFNAME" not in given:
        if interface := network.loopback_interface():
            defaults |= {"GLOO_SOCKET_IFNAME": interface, "ADJOURN_GLOO_DEFAULT": "1"}
    handled = ",".join(signal.Signals(number).name for number in job.signals)
    unset = {name: value for name, value in defaults.items() if name not in given}
    if job.keep or variables.KEEP_VARIABLE in given:  # an outer job's setting must not apply
        unset[variables.KEEP_VARIABLE] = codec.encode(job.keep) if job.keep else ""
    return unset | {"TORCHELASTIC_SIGNALS_TO_HANDLE": handled}


def own_gpu(local_rank: int, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that show a rank only its own GPU, for `--virtual-local-rank`.

    ROCm prefers HIP_VISIBLE_DEVICES, and wants CUDA_VISIBLE_DEVICES to agree with it. Raises
    `UsageError` if too few GPUs are visible.
    """
    names = ["CUDA_VISIBLE_DEVICES"]
    if given.get("HIP_VISIBLE_DEVICES"):
        names.insert(0, "HIP_VISIBLE_DEVICES")
    if (visible := given.get(names[0])) is None:
        return {names[0]: str(local_rank)}
    if local_rank >= len(gpus := visible.split(",")):
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each rank, but {names[0]} is {visible!r}. "
            "Lower --nproc-per-node."
        )
    return dict.fromkeys(names, gpus[local_rank].strip())


def for_rank(job: Job, assignment: Assignment, local_rank: int, folder: str) -> dict[str, str]:
    """Returns the variables of one rank in one attempt. `folder` is the job's private folder."""
    rank = assignment.first_rank + local_rank
    master_addr = assignment.host
    if job.rendezvous.max_nodes == 1 and job.rendezvous.host and job.rendezvous.port:
        master_addr = job.rendezvous.host  # also if it does not resolve yet
    config = variables.RankConfig(
        rank,
        assignment.size,
        assignment.host,
        assignment.port,
        job.rendezvous.run_id,
        assignment.attempts,
        job.timeouts if len(assignment.nodes) > 1 else replace(job.timeouts, node=0.0),
        assignment.max_restarts > 0 or job.rendezvous.max_nodes > 1,
        master_addr,
        job.rendezvous.backend != "static",
        job.shutdown_timeout,
        job.ports,
    )
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": assignment.node_rank,
        "ROLE_RANK": assignment.first_role_rank + local_rank,
        "ROLE_NAME": job.role,
        "WORLD_SIZE": assignment.size,
        "LOCAL_WORLD_SIZE": assignment.processes,
        "GROUP_WORLD_SIZE": len(assignment.nodes),
        "ROLE_WORLD_SIZE": assignment.role_size,
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": assignment.port,
        "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
        "TORCHELASTIC_MAX_RESTARTS": assignment.max_restarts,
        "TORCHELASTIC_RUN_ID": job.rendezvous.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        variables.JOB_VARIABLE: folder,
        variables.RANK_VARIABLE: codec.encode(config),
    }
    if job.virtual_local_rank:
        values |= {"LOCAL_RANK": 0, **own_gpu(local_rank, os.environ)}
    return {name: str(value) for name, value in values.items()}
