"""The guard's state machine, driven by seeded random orders of events. Every run checks the promises.

A simulated rank has a main thread, which carries out the steps of closing one at a time. Between any
two steps, other threads may learn of the outcome, a signal may come, or another rank may move.
"""

import itertools
import random
import signal

import pytest

from adjourn._model import guard_state
from adjourn._model.cause import Cause
from adjourn._model.guard_state import Action, BlockExit, GuardMode, GuardState, Phase
from adjourn._model.log_entries import Outcome

TEARDOWNS = {Action.DESTROY, Action.FINISH_ABORT, Action.ABORT_ALONE}
DEVICE_CALLS = {*TEARDOWNS, Action.WAIT_FOR_DEVICE, Action.START_ABORT, Action.FREE_GROUPS}


class Store:
    def __init__(self, size):
        self.size, self.outcome, self.finished = size, None, set()

    def decide(self, outcome):
        self.outcome = self.outcome or outcome


class Rank:
    def __init__(self, number, mode, store, rng, trouble):
        self.number, self.store, self.rng, self.trouble = number, store, rng, trouble
        self.state = GuardState(mode)
        self.log = []  # each action, with the state in which it was asked for
        self.was_cut_short = self.has_forked = False
        self.main = self.live()

    @property
    def actions(self):
        return [action for action, _ in self.log]

    def is_unlucky(self):
        return self.rng.random() < self.trouble

    def dispatch(self, event):
        before = self.state
        self.state, actions = guard_state.step(before, event)
        assert self.state.phase >= before.phase
        assert before.outcome in (None, self.state.outcome) and before.exit in (
            None,
            self.state.exit,
        )
        self.log += [(action, self.state) for action in actions]
        return actions

    def hear(self):
        if self.store.outcome:
            self.dispatch(guard_state.OutcomeKnown(self.store.outcome))

    def propose(self, kind):
        self.store.decide(Outcome(Cause(kind, (self.number,), "failed"), self.number))

    def run(self, event):
        for action in self.dispatch(event):
            yield
            if action is Action.PROPOSE_ERROR and not self.state.outcome:
                self.propose("exception")
                self.hear()
            elif action is Action.WAIT_FOR_DEVICE and self.is_unlucky():
                yield from self.run(guard_state.DeviceFailed())
            elif action is Action.ANNOUNCE_FINISH:
                self.store.finished.add(self.number)
                if len(self.store.finished) == self.store.size:
                    self.store.decide(Outcome(None, self.number))
            elif action is Action.WAIT_FOR_OUTCOME:
                while not self.state.outcome:
                    yield

    def live(self):
        has_error = self.is_unlucky()  # in init
        if not has_error:
            yield from self.run(guard_state.InitReturned())
            yield
            yield from self.run(guard_state.BlockEntered())
            for _ in range(self.rng.randrange(6)):
                yield
            has_error = self.is_unlucky() or Action.RAISE_CAUSE in self.actions
        way = BlockExit.END_OF_BLOCK
        if self.rng.random() < 0.3:
            way = (
                BlockExit.DESTROY_CALL
                if self.state.mode.is_implicit
                else BlockExit.INTERPRETER_EXIT
            )
        yield from self.run(guard_state.CloseRequested(way, has_error))
        while self.state.phase < Phase.TEARING_DOWN:
            if self.rng.random() < self.trouble / 10:  # by a second Ctrl-C
                self.was_cut_short = True
                self.propose("interrupt")
                break
            yield from self.run(guard_state.StepDone())
        yield from self.run(guard_state.TeardownOver())
        yield from self.run(guard_state.Released())

    def disturb(self):
        """What other threads, signal handlers and the launcher may do at any moment."""
        rng = self.rng
        if rng.random() < self.trouble / 5:
            self.propose("mismatch")
        if rng.random() < 0.4:
            self.hear()
        number = rng.choice([signal.SIGINT, signal.SIGTERM])
        events = [
            guard_state.SignalHandled(number, rng.random() < 0.5, rng.random() < 0.2),
            guard_state.SignalArrived(number),
            guard_state.HoldEnded(),
        ]
        if self.state.phase >= Phase.RUNNING:
            events += [guard_state.BlockEntered(), guard_state.InitReturned()]
        if self.state.is_closing:
            events.append(guard_state.CloseRequested(rng.choice(list(BlockExit)), has_error=True))
        if self.state.outcome:
            events.append(guard_state.OutcomeKnown(Outcome(Cause("lost", (), "a later cause"))))
        self.dispatch(rng.choice(events))


def simulate(rng):
    size, trouble, is_implicit = rng.randint(1, 4), rng.choice([0, 0.05, 0.3]), rng.random() < 0.5
    store = Store(size)
    policies = [GuardMode(is_implicit, serves_store=number == 0) for number in range(size)]
    ranks = [Rank(number, mode, store, rng, trouble) for number, mode in enumerate(policies)]
    alive = ranks.copy()
    for _ in range(5000):
        if not alive:
            return store, ranks, trouble
        rank = rng.choice(alive)
        if rng.random() < 0.5:
            rank.disturb()
        elif next(rank.main, "closed") == "closed":
            alive.remove(rank)
    raise AssertionError(f"a rank never closes: {[rank.state for rank in alive]}")


def check_one_rank(rank):
    state, actions = rank.state, rank.actions
    teardowns = [action for action in actions if action in TEARDOWNS]
    at_exit = state.exit is BlockExit.INTERPRETER_EXIT
    assert state.phase is Phase.CLOSED

    # Paired: the groups are ended once, and their hooks run before that.
    assert len(teardowns) == (0 if at_exit or rank.was_cut_short else 1)
    for action in set(Action) - {Action.RAISE_SIGNAL, Action.WAKE_WATCHDOG, Action.PROPOSE_ERROR}:
        assert actions.count(action) <= 1, action
    if teardowns:
        assert actions.index(Action.RUN_HOOKS) < actions.index(teardowns[0])

    # Init works again: whatever happened, all is released.
    assert Action.LEAVE_STORE in actions and (at_exit or Action.FREE_GROUPS in actions)

    for action, then in rank.log:
        # No device call from an exit hook.
        assert not (then.exit is BlockExit.INTERPRETER_EXIT and action in DEVICE_CALLS)
        # Two ways out: after a failure, nothing waits for the device or for the peers.
        if action in (Action.WAIT_FOR_DEVICE, Action.ANNOUNCE_FINISH, Action.DESTROY):
            assert not then.cause and not guard_state.has_failed(then)
        if action is Action.DESTROY:
            assert not then.has_error
        if action is Action.RAISE_CAUSE:
            assert then.phase is Phase.RUNNING and then.cause
        # No harm: while a rank may still be working, only a failure starts its deadline.
        if action is Action.ARM_DEADLINE and not then.cause:
            assert then.phase >= Phase.WAITING_FOR_PEERS

    if state.cause:
        # Every failure has a deadline, before anything that could block. It is told once.
        assert actions.index(Action.ARM_DEADLINE) < actions.index(Action.REPORT_CAUSE)
    if Action.START_ABORT in actions:
        # Nothing spoiled is kept: a running block gets its exception before the abort.
        start = actions.index(Action.START_ABORT)
        assert actions.index(Action.REPORT_CAUSE) < start
        if rank.log[start][1].phase is Phase.RUNNING:
            assert actions.index(Action.RAISE_CAUSE) < start
    if Action.FINISH_ABORT in actions:
        assert actions.index(Action.START_ABORT) < actions.index(Action.FINISH_ABORT)


def check_all_ranks(store, ranks, trouble):
    assert store.outcome and {rank.state.outcome for rank in ranks} <= {store.outcome, None}
    # A failed attempt never ends in success, nor an untroubled one in failure.
    if any(guard_state.has_failed(rank.state) for rank in ranks):
        assert store.outcome.cause
    if not trouble:
        assert store.outcome.cause is None
        assert not any({Action.START_ABORT, Action.RAISE_CAUSE} & {*r.actions} for r in ranks)
    # All take the same way. A script's own destroy does not wait to learn which that is.
    if not ranks[0].state.mode.is_implicit:
        ways = {action for rank in ranks for action in rank.actions if action in TEARDOWNS}
        assert ways <= {Action.FINISH_ABORT if store.outcome.cause else Action.DESTROY}


@pytest.mark.parametrize("seed", range(10))
def test_the_promises_hold_in_any_order_of_events(seed):
    rng, seen = random.Random(seed), set()
    for _ in range(500):
        store, ranks, trouble = simulate(rng)
        check_all_ranks(store, ranks, trouble)
        for rank in ranks:
            check_one_rank(rank)
            seen.update(rank.actions)
    assert seen == set(Action) - {Action.REMOVE_HANDLERS}


@pytest.mark.parametrize("phase", Phase)
def test_a_forked_child_touches_no_group(phase):
    state, actions = guard_state.step(GuardState(GuardMode(), phase), guard_state.Forked())
    assert state.phase is Phase.CLOSED and set(actions) <= {Action.REMOVE_HANDLERS}
    cause = guard_state.OutcomeKnown(Outcome(Cause("lost", (), "")))
    for event in (
        cause,
        guard_state.CloseRequested(BlockExit.END_OF_BLOCK, True),
        guard_state.TeardownOver(),
    ):
        assert guard_state.step(state, event) == (state, ())


def test_a_cause_before_the_block_arms_the_deadline_at_once_and_is_raised_on_entry():
    cause = guard_state.OutcomeKnown(Outcome(Cause("lost", (), "")))
    state, actions = guard_state.step(GuardState(GuardMode(), Phase.READY), cause)
    assert actions[0] is Action.ARM_DEADLINE and Action.RAISE_CAUSE not in actions
    assert guard_state.step(state, guard_state.BlockEntered())[1] == (Action.RAISE_CAUSE,)


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product([signal.SIGINT, signal.SIGTERM], repeat=2))
)
def test_a_held_signal_is_raised_once_and_only_a_second_ctrl_c_cuts_the_hold_short(first, second):
    state, raised = GuardState(GuardMode(), Phase.RUNNING), []
    for event in (
        guard_state.SignalHandled(first, can_raise=False, is_unwinding=False),
        guard_state.SignalHandled(second, can_raise=False, is_unwinding=False),
        guard_state.HoldEnded(),
        guard_state.HoldEnded(),
    ):
        state, actions = guard_state.step(state, event)
        raised.append(Action.RAISE_SIGNAL in actions)
    at_once = first == second == signal.SIGINT
    assert raised == [False, at_once, not at_once, False]
