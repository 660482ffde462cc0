"""Torch elastic's rendezvous, which tells each node its number and gives them a common store."""

import os
import socket
from typing import Any


def names_this_machine(host: str) -> bool:
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    try:
        return _matches_machine_hostname(host)
    except socket.gaierror:
        return False


def handler(
    backend: str,
    endpoint: str,
    run_id: str,
    nodes: tuple[int, int],
    local_addr: str | None,
    settings: dict[str, Any],
) -> Any:
    """A store that this process already serves on the endpoint's port is the one it will use."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    # Otherwise it opens a store for the ranks on every interface. We open our own.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    parameters = RendezvousParameters(backend, endpoint, run_id, *nodes, local_addr, **settings)
    return registry.get_rendezvous_handler(parameters)


def is_closed(error: BaseException) -> bool:
    """Whether the job ended while this node was waiting to join it."""
    return type(error).__name__ in ("RendezvousClosedError", "RendezvousGracefulExitError")
