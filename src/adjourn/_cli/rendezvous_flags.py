"""Works out from torchrun's flags where and how the nodes of a job meet.

`run.py` calls `resolve` in the launcher, before anything is started. Nothing here uses the network.
"""

import argparse
import re
import uuid

from adjourn._cli import values
from adjourn._launch.config import Rendezvous
from adjourn._model.cause import UsageError

_STATIC_PORT, _C10D_PORT = 29500, 29400
_NUMBER = r"\+?\d{1,9}", "a whole number"
# The keys of --rdzv-conf that torch reads, with a pattern and a description of their values.
# Torch would complain of a bad one only once the first node is up.
_SETTINGS = {
    "static": {"timeout": _NUMBER},
    "c10d": {
        **{f"{name}_timeout": _NUMBER for name in ("join", "last_call", "close", "read")},
        "keep_alive_interval": _NUMBER,
        "keep_alive_max_attempt": _NUMBER,
        "is_host": ("(?i)[01tfyn]|true|false|yes|no", "true or false"),
        "store_type": ("(?i)tcp|file", "tcp or file"),
    },
}
_SET_BY_FLAGS = {
    "backend": "--rdzv-backend",
    "endpoint": "--rdzv-endpoint",
    "run_id": "--rdzv-id",
    "min_nodes": "--nnodes",
    "max_nodes": "--nnodes",
    "local_addr": "--local-addr",
}


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    """Splits `--rdzv-endpoint` into its host and port. An IPv6 address must be in brackets."""
    match = re.fullmatch(r"(\[[^]]+\]|[^:]+)(?::(\d+))?", text.strip())
    try:
        if match:
            return values.host(match[1]), values.port(match[2]) if match[2] else default_port
    except argparse.ArgumentTypeError:
        pass
    raise UsageError(f"--rdzv-endpoint must be HOST or HOST:PORT, not {text!r}.")


def _address(given: argparse.Namespace, notes: list[str]) -> tuple[str | None, int | None]:
    """Returns the host and the port that the flags name for the rendezvous, or None for each.

    Both are None with `--standalone`, and for an endpoint that only its backend understands, such
    as the path of a file store.
    """
    host, port = given.master_addr or None, given.master_port
    if given.standalone:
        if host or port or given.rdzv_endpoint:
            notes.append("--standalone ignores --master-addr, --master-port and --rdzv-endpoint")
        return None, None
    if not given.rdzv_endpoint:
        return host, port
    if host or port:
        notes.append("--master-addr and --master-port have no effect beside --rdzv-endpoint")
    if given.rdzv_backend == "static":
        return _endpoint(given.rdzv_endpoint, _STATIC_PORT)
    return _endpoint(given.rdzv_endpoint, _C10D_PORT) if _is_c10d_over_tcp(given) else (None, None)


def _is_c10d_over_tcp(given: argparse.Namespace) -> bool:
    return given.rdzv_backend == "c10d" and given.rdzv_conf.get("store_type", "").lower() != "file"


def _check_settings(given: argparse.Namespace) -> None:
    """Raises `UsageError` for an invalid `--rdzv-conf` or `--rdzv-id`."""
    if key := next((key for key in given.rdzv_conf if key in _SET_BY_FLAGS), None):
        raise UsageError(f"--rdzv-conf cannot set {key}. Use {_SET_BY_FLAGS[key]}.")
    if not (given.rdzv_id or "").isprintable():
        raise UsageError(f"--rdzv-id must be printable text, not {given.rdzv_id!r}.")
    for key, (pattern, expected) in _SETTINGS.get(given.rdzv_backend, {}).items():
        if key in given.rdzv_conf and not re.fullmatch(pattern, value := given.rdzv_conf[key]):
            raise UsageError(f"--rdzv-conf: {key} must be {expected}, not {value!r}.")


def resolve(given: argparse.Namespace, notes: list[str]) -> Rendezvous:
    """Returns the rendezvous that the flags ask for, or raises `UsageError` if they conflict.

    It appends a line to `notes` for each flag that has no effect.
    """
    least, _, most = given.nnodes.partition(":")
    min_nodes, max_nodes = int(least), int(most or least)
    if min_nodes > max_nodes:
        raise UsageError(f"--nnodes={given.nnodes} has MIN above MAX. Swap them.")
    if given.standalone and min_nodes > 1:
        raise UsageError(
            f"--standalone is for one machine, but --nnodes={given.nnodes}. Leave one out."
        )
    static = given.rdzv_backend == "static"
    if static and given.node_rank >= max_nodes and not given.standalone:
        raise UsageError(
            f"--node-rank={given.node_rank} needs a larger --nnodes. Nodes count from 0."
        )
    if not static and given.node_rank:
        notes.append(f"--node-rank has no effect: the {given.rdzv_backend} rendezvous assigns it")
    host, port = _address(given, notes)
    if max_nodes == 1 or given.standalone:
        if given.rdzv_conf or not static:
            notes.append(
                "one machine needs no rendezvous, so --rdzv-backend and --rdzv-conf have no effect"
            )
        run_id = given.rdzv_id or ("none" if port else str(uuid.uuid4()))
        return Rendezvous(host=host or given.local_addr or None, port=port or 0, run_id=run_id)
    _check_settings(given)
    if static:
        if min_nodes != max_nodes:
            notes.append(f"the static rendezvous waits for all {max_nodes} nodes; c10d would not")
        min_nodes, host, port = (
            max_nodes,
            host or "localhost",
            _STATIC_PORT if port is None else port,
        )
    elif not given.rdzv_endpoint:
        if not _is_c10d_over_tcp(given):
            raise UsageError(f"--rdzv-backend={given.rdzv_backend!r} needs --rdzv-endpoint.")
        host, port = "localhost", _C10D_PORT
        notes.append(f"there is no --rdzv-endpoint, so the nodes meet at {host}:{port}")
    if host and not port:
        raise UsageError("port 0 cannot be told to other nodes. Give the rendezvous a real port.")
    return Rendezvous(
        given.rdzv_backend,
        host,
        port or 0,
        given.rdzv_id or "none",
        min_nodes,
        max_nodes,
        given.node_rank,
        given.local_addr,
        given.rdzv_endpoint,
        given.rdzv_conf,
        given.node_timeout,
    )
