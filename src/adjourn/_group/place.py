"""Which rank this process is and where the others are, from arguments and the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlparse

from adjourn._model.cause import AdjournError


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    scheme: str  # of the init method; empty if a store was given
    host: str | None
    port: int | None


def _number(name: str, value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        raise AdjournError(f"{name} must be a whole number, not {value!r}.") from None


def _from(environment: Mapping[str, str], *names: str) -> int | None:
    name = next((name for name in names if environment.get(name)), None)
    return None if name is None else _number(name, environment[name])


def locate(arguments: Mapping[str, Any], environment: Mapping[str, str]) -> Place:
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
    return Place(rank, size, rank if local_rank is None else local_rank, scheme, host, port)
