"""What follows an attempt. Every launcher works this out from the same facts."""

from dataclasses import dataclass

from adjourn._model.cause import Cause

STOP = "stop"
RESTART = "restart"  # the same nodes, at the cost of one restart
REPLACE = "replace"  # a new rendezvous, at the cost of one restart
RESIZE = "resize"  # a new rendezvous, at no cost


@dataclass(frozen=True)
class Facts:
    cause: Cause | None
    restarts_left: int
    nodes: int = 1
    min_nodes: int = 1
    can_reform: bool = False  # the rendezvous can take place again
    leaving: int = 0  # nodes that were told to stop
    lost: int = 0
    joining: bool = False


def after(facts: Facts) -> str:
    if facts.cause is None or facts.cause.kind == "repeat":
        return STOP
    gone = facts.leaving + facts.lost
    if facts.can_reform and (gone or facts.joining) and facts.nodes - gone >= facts.min_nodes:
        return RESIZE
    if facts.cause.kind == "interrupt" or facts.leaving or facts.restarts_left <= 0:
        return STOP
    if facts.lost:
        return REPLACE if facts.can_reform else STOP
    return RESTART
