"""Agreeing with the other ranks, without a launcher, on keys that no earlier group has used."""

import uuid
from datetime import timedelta

from adjourn._control.store_client import StoreClient
from adjourn._group.connect.reach import wait

_last_name = ""


def agree_on_name(store: StoreClient, rank: int, size: int, timeout: timedelta) -> str:
    """The store may hold the keys of dead processes, as it does after torchrun restarts.

    No counter survives that, so each rank takes a ticket and the living rank 0 answers it.
    """
    global _last_name
    if rank == 0:
        name = uuid.uuid4().hex[:12]

        def all_have_joined() -> bool:
            first, last = int(store.get("answered") or 0), store.count("tickets")
            if last > first:
                answers = {f"ticket/{number}": name for number in range(first + 1, last + 1)}
                store.set({**answers, "answered": str(last)})
            return store.is_complete(f"joined/{name}", size - 1)

        wait(all_have_joined, timeout, "not every rank has joined")
        return name
    ticket = name = ""

    def has_name() -> bool:
        nonlocal ticket, name
        ticket = ticket or f"ticket/{store.take_number('tickets')}"
        if (answer := store.get(ticket)) is None:
            return False
        name, ticket = answer[:32].decode(errors="replace"), ""
        return name != _last_name  # or rank 0 is still admitting others to the group that we left

    wait(has_name, timeout, "rank 0 has not joined")
    store.join(f"joined/{name}", {rank: ""})
    _last_name = name
    return name
