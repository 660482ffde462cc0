"""A signal handler may send an event between any two instructions of another `dispatch`."""

import itertools
import sys

from adjourn._group import state_machine
from adjourn._group.state_machine import StateMachine
from adjourn._model.guard_state import GuardMode, GuardState


def test_no_event_is_left_queued_or_performed_by_the_other_caller(monkeypatch):
    monkeypatch.setattr(state_machine.guard_state, "step", lambda state, event: (state, [event]))

    def interrupted_at(instruction):
        performed, seen, in_handler = [], itertools.count(), []
        machine = StateMachine(
            GuardState(GuardMode()), lambda action: performed.append((action, bool(in_handler)))
        )

        def trace(frame, kind, _):
            frame.f_trace_opcodes = True
            if kind == "opcode" and next(seen) == instruction:
                in_handler.append(True)
                machine.dispatch("signal")
                in_handler.clear()
            return trace if frame.f_code.co_filename == state_machine.__file__ else None

        sys._getframe().f_trace_opcodes = True  # or Python 3.12 sends no opcode events
        sys.settrace(trace)
        try:
            machine.dispatch("close")
        finally:
            sys.settrace(None)
        return performed if next(seen) > instruction else None

    results = list(itertools.takewhile(bool, map(interrupted_at, itertools.count())))
    assert len(results) > 20
    for performed in results:
        assert sorted(action for action, _ in performed) == ["close", "signal"]
        assert ("close", False) in performed  # closing blocks, so no handler may be left with it
