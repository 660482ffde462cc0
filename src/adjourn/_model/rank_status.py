"""`RankStatus`, which says where one rank is at one moment, and the records inside it.

A rank builds one when it is probed, by another rank's watchdog or by the launcher. `deadlock.py`
and `blame.py` draw their conclusions from the statuses of all ranks.
"""

from dataclasses import dataclass, field

from adjourn._model.cause import Cause

RUNNING = "running"
WAITING = "waiting"  # in a call that returns only when peers do their part
BROKEN = "broken"  # a connection to a peer failed under it
FINISHED = "finished"  # it will issue nothing more in this generation

LOADER = "DataLoader"  # in place of a call: it waits for a batch from a worker

LAUNCHERS_STORE = "the launcher"  # as `Init.store`
UNKNOWN = 1 << 30  # in place of the number of a collective or of a group


@dataclass(frozen=True)
class Op:
    """A collective that a rank has issued, and that has usually not completed yet.

    `number` counts the collectives of its group. Number 0 is the group's creation.
    """

    group: str
    number: int
    name: str
    shape: str = ""
    payload: str = ""  # what must be equal on all ranks; empty where it may differ
    awaited: bool = True  # the rank may be waiting for this one
    on_device: bool = False  # queued on a GPU, so the host may be anywhere by now
    times_out: bool = False  # the program has given it a short timeout
    thread: str = ""  # the program's thread that issued it, unless that is the main one

    def unnumbered(self) -> "Op":
        """Returns an op that proves nothing, for a wait whose number other ranks cannot match."""
        return Op("", UNKNOWN, "", awaited=self.awaited, on_device=self.on_device)


@dataclass(frozen=True)
class Transfer:
    """A send or a receive that the rank is waiting for."""

    call: str  # "send" or "recv"
    group: str
    peer: int | None  # a global rank; None for a receive from any
    tag: int = 0
    number: int = 0  # tells it from the next one that is made on the same line
    shape: str = ""
    is_blocking: bool = False  # on gloo, so it returns only once the peer has done its part
    times_out: bool = False  # the program has given it a short timeout

    def __str__(self) -> str:
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{self.call} {'to' if self.call == 'send' else 'from'} {peer}"


@dataclass(frozen=True)
class TimedOut:
    """A wait that torch's timeout has ended."""

    call: str
    location: str
    ops: tuple[Op, ...] = ()
    transfer: Transfer | None = None


@dataclass(frozen=True)
class Init:
    """What a rank has passed to `init_process_group`, for a group that is still open."""

    rank: int
    size: int
    store: str  # equal on the ranks that meet there; empty if we cannot tell
    location: str = ""
    is_opening: bool = True  # the call has not returned
    # A process that the launcher has not started may be going to join on that store.
    admits_others: bool = True


@dataclass(frozen=True)
class GroupInfo:
    """What a rank knows of a process group that it belongs to, or has belonged to."""

    members: str  # from `rank_sets.pack`
    issued: int | None = None  # an upper bound on the number of its last collective
    queued: int | None = None  # the same for its GPU backend, which counts on its own
    destroyed: bool = False
    location: str = ""

    def count(self, on_device: bool) -> int | None:
        """Returns `queued` for the GPU backend, and `issued` otherwise."""
        return self.queued if on_device else self.issued


@dataclass(frozen=True)
class RankStatus:
    """What one rank is doing, and what it has issued in each of its groups."""

    rank: int
    state: str = RUNNING
    host: str | None = None
    pid: int | None = None
    call: str = ""
    location: str = ""
    within: str = ""  # the framework's frame, when it lies between the user's and torch's
    stack: tuple[str, ...] = ()
    waited: float = 0.0
    idle: float | None = None  # seconds since its last collective, while its group is open
    wait_share: float | None = None  # of its recent time; only in a launcher's probe
    last: str = ""  # the last collective that it issued
    error: Cause | None = None  # an exception of its own, in flight
    ops: tuple[Op, ...] = ()
    recent: tuple[Op, ...] = ()  # its last few collectives on gloo, completed or not
    transfer: Transfer | None = None
    moves_data: bool = False  # an `isend` or an `irecv` that we cannot see may be under way
    timed_out: TimedOut | None = None  # set if `error` is torch's timeout
    unused: tuple[str, ...] = ()  # the DDP parameters that its last backward has left out
    forward_alone: bool = False  # in DDP's forward, for evaluation or under a rank condition
    init: Init | None = None  # only in the launcher's probe of the ranks' inits
    is_blocked: bool = False  # no thread can issue anything until an awaited op completes
    # The program may catch torch's error after a short timeout, or when a peer leaves.
    survives_timeout: bool = False
    survives_departure: bool = False
    is_unseen: bool = False  # it has exited, and may have been in the group without a guard
    groups: dict[str, GroupInfo] = field(default_factory=dict)
    # torch numbers groups in the order of creation. `groups` is complete from `known_from` on,
    # and the rank has not yet reached the call that makes number `known_until`.
    known_from: int = UNKNOWN
    known_until: int = UNKNOWN

    @property
    def place(self) -> str:
        """Text such as `all_reduce at train.py:58`, as far as its parts are known."""
        parts = [str(self.transfer or self.call), self.location and f"at {self.location}"]
        return " ".join(filter(None, [*parts, self.within and f"(in {self.within})"]))
