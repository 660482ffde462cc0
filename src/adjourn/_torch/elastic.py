"""Calls the parts of torch elastic that the launcher uses: rendezvous, events and NUMA binding.

Each function imports torch only when it is called, since a job may need none of them.
"""

import importlib
import inspect
import json
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any

from adjourn._model import events
from adjourn._model.cause import UsageError
from adjourn._torch import contract, patch, rendezvous_state

_STATES = {events.ATTEMPT: "START", events.FAILURE: "FAILED", events.INTERRUPT: "TERMINATED"}
_CONTENTION_SECONDS = 10.0  # to repeat a write of the state if another node's came first


def names_this_machine(host: str) -> bool:
    """Whether torchrun would take that host name or address for this machine's."""
    from torch.distributed.elastic.rendezvous import utils

    try:
        return utils._matches_machine_hostname(host)
    except AttributeError:  # `rendezvous_handler` warns of it
        return False
    except socket.gaierror:
        return False


def rendezvous_handler(
    backend: str,
    endpoint: str,
    run_id: str,
    nodes: tuple[int, int],
    local_addr: str | None,
    settings: dict[str, Any],
) -> Any:
    """Returns elastic's handler for that backend.

    If this process already serves a store on the endpoint's port, the handler uses that one.
    """
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    contract.check(contract.RENDEZVOUS)
    # Otherwise it opens a store for the ranks on every interface. We open our own.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    parameters = RendezvousParameters(backend, endpoint, run_id, *nodes, local_addr, **settings)
    handler = registry.get_rendezvous_handler(parameters)
    replace_state_format(handler)
    return handler


def replace_state_format(handler: Any) -> None:
    """Has a dynamic rendezvous share its state as JSON. Call it before the handler is used."""
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    if isinstance(handler, dynamic_rendezvous.DynamicRendezvousHandler):
        if contract.check(contract.RENDEZVOUS_FORMAT, live=handler):
            dynamic_rendezvous.pickle = rendezvous_state.StateFormat(dynamic_rendezvous, handler)


def is_rendezvous_timeout(error: BaseException) -> bool:
    return type(error).__name__ == "RendezvousTimeoutError"


class _Reconnecting:
    """Replaces the store in a c10d handler, whose own client is dead after one connection reset."""

    def __init__(self, handler: Any, request: Callable[[Callable[[Any], Any]], Any]) -> None:
        self._handler, self._request = handler, request

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(store: Any, *arguments: object) -> Any:
            self._handler._store = store  # the nodes of the next round get this one
            return getattr(store, method)(*arguments)

        return lambda *arguments: self._request(lambda store: call(store, *arguments))


class Participants:
    """The nodes that take part in a dynamic rendezvous, which is that of c10d or etcd-v2.

    Elastic can neither give one node's place to another nor reserve it, so we edit the state that
    its handlers share, by its own protocol.
    """

    def __init__(self, handler: Any) -> None:
        from torch.distributed.elastic.rendezvous import dynamic_rendezvous

        self._handler, self._node, self._theirs = handler, handler._this_node, handler._state_holder
        self.store, self.own_name = handler._store, repr(self._node)
        self._format: rendezvous_state.StateFormat = dynamic_rendezvous.pickle
        self._format.may_close = False  # `SpareList` tells of the job's end, under its seal
        self.expiry_seconds = self._format.expiry_seconds
        self._round = -1  # the last in which this node has had a place
        self._exit = dynamic_rendezvous._RendezvousExitOp
        self._finish = dynamic_rendezvous._Action.FINISH
        patch.wrap(handler._op_executor, "run", self._run)

    @classmethod
    def of(cls, handler: Any) -> "Participants | None":
        """Returns None if the handler shares no such state, or, after a warning, another kind."""
        from torch.distributed.elastic.rendezvous import dynamic_rendezvous

        has_format = isinstance(
            vars(dynamic_rendezvous).get("pickle"), rendezvous_state.StateFormat
        )
        return (
            cls(handler) if has_format and contract.check(contract.SPARES, live=handler) else None
        )

    def send_through(self, request: Callable[[Callable[[Any], Any]], Any]) -> None:
        """Sends a c10d handler's requests through `request`, which reconnects after a reset.

        `request` calls its argument with a working client of the store.
        """
        self._theirs._backend._store = _Reconnecting(self._handler, request)

    def _read(self) -> Any:
        """Reads the shared state into a new holder, since the handler's threads use their own."""
        holder = type(self._theirs)(self._theirs._backend, self._theirs._settings, cache_duration=0)
        holder.sync()
        return holder

    def count(self) -> int:
        return len(self._read().state.participants)

    def waiting(self) -> list[str]:
        """Returns the names of the nodes that wait for a place, in a job that has room."""
        return [repr(node) for node in self._read().state.wait_list]

    def occupants(self) -> set[str]:
        """Returns the names of the nodes of a complete round, or one for a job of another kind."""
        state = self._read().state
        if self._format.is_foreign:
            return {"foreign"}
        return {repr(node) for node in state.participants} if state.complete else set()

    def record_round(self) -> None:
        """Records that this node has used the place which `next_rendezvous` has just given it."""
        self._round = self._theirs.state.round

    def _run(self, run: Callable[..., None], operation: Any, *args: Any, **kwargs: Any) -> None:
        """Runs one of the handler's operations. An exit does not give up a reserved place."""

        def exit_from_last_round(context: Any, deadline: float) -> Any:
            is_last = context.state.round == self._round
            return operation(context, deadline) if is_last else self._finish

        is_exit = isinstance(operation, self._exit)
        run(exit_from_last_round if is_exit else operation, *args, **kwargs)

    def take_place(self, names: Collection[str], rank: int) -> bool:
        """Makes this node a participant of a complete round, beside only those in `names`.

        Returns whether that worked. This node's `next_rendezvous` then returns.
        """

        def enter(state: Any) -> None:
            state.participants[self._node] = rank
            state.last_heartbeats[self._node] = rendezvous_state.now()
            state.wait_list.discard(self._node)
            state.redundancy_list.discard(self._node)
            self._round = state.round

        return self._change_round(names, enter)

    def open_next_round(self, names: Collection[str]) -> None:
        """Ends a complete round, and reserves places in the next for the participants in `names`.

        Elastic would wait 15 s for the nodes that have gone. It would then give the places to those
        that ask first, so that newcomers could push out the nodes that have the kept state.
        """
        settings = self._handler.settings

        def advance(state: Any) -> None:
            state.complete, state.round = False, state.round + 1
            if len(state.participants) >= settings.min_nodes:
                state.deadline = rendezvous_state.now() + settings.timeout.last_call

        self._change_round(names, advance)

    def _change_round(self, names: Collection[str], change: Callable[[Any], None]) -> bool:
        """Removes the participants of a complete round that are not in `names`, and calls `change`.

        Returns whether the changed state has been written.
        """
        due = time.monotonic() + _CONTENTION_SECONDS
        while time.monotonic() < due:
            holder = self._read()
            if not (state := holder.state).complete:
                return False
            for node in [each for each in state.participants if repr(each) not in names]:
                del state.participants[node], state.last_heartbeats[node]
            change(state)
            holder.mark_dirty()
            if holder.sync():
                return True
        return False


def is_rendezvous_closed(error: BaseException) -> bool:
    """Whether the job ended while this node was waiting to join it."""
    return type(error).__name__ in ("RendezvousClosedError", "RendezvousGracefulExitError")


def has_event_handler(name: str) -> bool:
    from torch.distributed.elastic.events.handlers import get_logging_handler

    try:
        get_logging_handler(name)
    except KeyError:
        return False
    return True


def record_event(handler: str, event: Mapping[str, Any], role: str) -> None:
    """Sends one of our events to an elastic event handler, under torchrun's name if it has one."""
    from torch.distributed.elastic import events as elastic

    if not has_event_handler(handler):  # the job is ending because that name is unknown
        return
    state, cause = _STATES.get(event["event"]), event.get("cause", {})
    if event["event"] == events.END:
        state = "FAILED" if event["exit_code"] else "SUCCEEDED"
    rank = next(iter(cause.get("ranks", ())), None)
    metadata = {
        "run_id": event["run_id"],
        "global_rank": rank,
        "role": role,
        "hostname": socket.gethostname(),
        "state": state,
        "raw_error": event["text"] if state == "FAILED" else None,
        "metadata": json.dumps(event),
    }
    name = f"torchelastic.worker.status.{state}" if state else f"adjourn.{event['event']}"
    source = elastic.EventSource.AGENT if rank is None else elastic.EventSource.WORKER
    milliseconds = round(datetime.fromisoformat(event["time"]).timestamp() * 1000)
    elastic.record(elastic.Event(name, source, milliseconds, metadata), handler)


def numa_cpus(local_rank: int, mode: str) -> list[int]:
    """Returns the CPUs that torchrun's `--numa-binding` gives that rank, or raises UsageError."""
    try:
        binding = importlib.import_module("torch.numa.binding")
        choose = binding._get_logical_cpus_to_bind_to
        options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
        index = next(iter(inspect.signature(choose).parameters))  # renamed in torch 2.16
        if not (chosen := sorted(choose(**{index: local_rank}, numa_options=options))):
            raise ValueError(f"no CPU is left for local rank {local_rank}")
        return chosen
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"--numa-binding cannot be applied ({reason}). Leave it out.") from None
