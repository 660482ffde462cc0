"""How the ranks of a group come to one outcome, and how its cause is reported once.

A rank that fails proposes a cause in the store, and the last rank to finish proposes success. The
first proposal stands. A rank's own exception is often just the echo of a peer's failure, such as a
broken connection, so `explain` looks for what is behind it before anything is proposed.

The thread that closes the group proposes its error or its finish. The watchdog and its probes
propose what they find, and `report` runs on whichever thread first learns of the cause. After a
failure, requests have a short timeout, since the store may have gone with the rank that failed.
"""

import contextlib
import math

from adjourn._control.connections import StoreError, StoreGone, StoreTimeout
from adjourn._group import async_raise, exceptions, probes
from adjourn._group.connect import GroupConnection
from adjourn._group.probes import StatusSource
from adjourn._group.state_machine import StateMachine
from adjourn._model import codec, render
from adjourn._model.cause import Cause
from adjourn._model.guard_state import BlockExit, OutcomeKnown, Phase
from adjourn._model.log_entries import LAUNCHER, Notice, Outcome
from adjourn._model.rank_status import RankStatus
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import console, debug, frames, sync, threads
from adjourn._torch import errors, stores, world

# How long the process that serves the store waits for the others to leave. There is a bound, since
# a peer may have been killed, or be waiting for the store to go.
_SERVER_STAYS_SECONDS = 120.0
_STOPPED_SECONDS = 1.0  # for the other ranks to say where the failure has found them
# How long a peer may be silent after a connection has broken. A launcher knows if it has died.
_SILENCE_SECONDS, _SILENCE_WITH_LAUNCHER_SECONDS = 0.8, 5.0

_notified: set[str] = set()


class Agreement:
    """One rank's part in deciding the outcome, in reporting it, and in leaving the store."""

    def __init__(
        self, connection: GroupConnection, machine: StateMachine, status_source: StatusSource
    ) -> None:
        self._connection, self._machine, self._status_source = connection, machine, status_source
        self._rank, self._launcher, self._log = connection.rank, connection.launcher, connection.log
        self._hurried_log = connection.log.with_timeout(STORE_AFTER_FAILURE_SECONDS)
        is_script = machine.state.mode.is_implicit
        self._log_at_finish = (
            self._log if is_script else self._log.with_timeout(connection.store_silence_seconds)
        )
        self._reporter: threads.Task[None] | None = None

    def _outcome(self, cause: Cause | None) -> Outcome:
        is_fatal = self._machine.state.mode.is_implicit and cause is not None
        return Outcome(cause, self._rank, is_fatal, self._log.generation)

    def propose(self, cause: Cause | None) -> None:
        """Proposes a cause, or success for None, and tells the state machine whichever came first.

        If the store fails, this rank goes by its own cause, or else by the loss of the store.
        """
        log = self._hurried_log if cause else self._log_at_finish
        try:
            outcome = log.decide(self._outcome(cause), self._log.cursor)
        except StoreError as error:
            if not cause and self._machine.state.mode.is_implicit:
                return  # the launcher is stopped, and will judge by the exit statuses
            outcome = self._outcome(cause or _lost_store(error))
        self._machine.dispatch(OutcomeKnown(outcome))

    def fail_without_store(self, error: StoreError) -> None:
        """Fails the group on this rank alone, with the loss of the store as the cause."""
        self._machine.dispatch(OutcomeKnown(self._outcome(_lost_store(error))))

    def propose_error(self, error: BaseException) -> None:
        """Proposes the cause behind this rank's exception, unless there is an outcome already."""
        if self._machine.state.outcome is None:
            self._status_source.record_failure(error)
            if cause := self.explain(error):
                self.propose(cause)

    def explain(self, error: BaseException) -> Cause | None:
        """Returns the cause behind this rank's exception, or None if another rank has named it.

        For a timeout or a broken connection it probes the other ranks, which can take seconds.
        """
        earlier = self._status_source.earlier_error
        if cause := self._wait_behind(exceptions.behind_exit(error, earlier)):
            return cause
        if own := exceptions.own(error, earlier):
            return self._status_source.own_cause or exceptions.describe(own, self._rank, earlier)
        if isinstance(error, exceptions.PEER_FAILURES):
            return error.cause
        named, silence = self._machine.decided, _SILENCE_SECONDS
        if self._launcher:
            silence = _SILENCE_WITH_LAUNCHER_SECONDS
            if self._machine.state.phase is Phase.CLOSED:
                named = self._launcher.ended
        log, cause = self._log.with_timeout(silence + STORE_AFTER_FAILURE_SECONDS), None
        try:
            cause = probes.explain_broken_connection(
                log, self._status_source.last(), silence, named
            )
        except StoreError as store_error:
            # If the store has gone, the reader thread is about to report the same. After any other
            # failure of the store, our own error is all that we know.
            if isinstance(store_error, StoreGone) and self._machine.state.phase is not Phase.CLOSED:
                cause = _lost_store(store_error)
        return None if named.is_set() else cause or exceptions.describe(error, self._rank)

    def _wait_behind(self, error: BaseException) -> Cause | None:
        """Returns the deadlock, or the absent rank, that has led to torch's error, if any has."""
        if not (errors.is_timeout(error) or errors.is_broken_connection(error)):
            return None
        log, location = self._hurried_log, frames.location(frames.of_traceback(error.__traceback__))
        with contextlib.suppress(StoreError):  # then the error has to speak for itself
            if cause := probes.suspected_deadlock(log, self._rank, location):
                return cause
            if (me := self._status_source.after(error)).timed_out:
                return probes.explain_timeout(log, me, self._machine.decided)
        return None

    def announce_finish(self, error: BaseException | None) -> bool:
        """Records in the store that this rank will issue no more collectives.

        The last rank to do so proposes success. Returns True if other ranks have yet to finish.
        """
        text = codec.encode(self._status_source.record_finish(error))
        try:
            store = self._log_at_finish.store
            is_last = store.join_as_last("finished", self._rank, self._log.size, text)
        except StoreError as store_error:
            if not self._machine.state.mode.is_implicit:  # a script's own destroy needs no store
                self.fail_without_store(store_error)
            return False
        if is_last:
            self.propose(None)
        return not is_last

    def wait(self, ready: sync.Flag) -> None:
        """Blocks until `ready` is set or the outcome is known.

        Live peers may take any time. The store is asked once a second, and the group fails if it
        has gone, or has been silent for the connection's `store_silence_seconds`.
        """
        silence = 0.0
        while not ready.wait(1.0) and self._machine.state.outcome is None:
            try:
                if outcome := self._log.outcome():
                    self._machine.dispatch(OutcomeKnown(outcome))
            except StoreError as error:
                silence += self._log.store.timeout
                if (
                    not isinstance(error, StoreTimeout)
                    or silence >= self._connection.store_silence_seconds
                ):
                    self.fail_without_store(error)
            else:
                silence = 0.0

    def notify(self, text: str, once: bool = False) -> None:
        """Prints a notice for the user, through every launcher if there are any."""
        if self._launcher:
            self._launcher.send(Notice(text, once))
        else:
            console.announce(text)

    def notify_once(self, name: str, text: str) -> None:
        """Prints a notice once, however many ranks call this with `name`, in any group."""
        with contextlib.suppress(StoreError):  # the job has failed or ended, which matters more
            if name not in _notified and self._hurried_log.store.claim(name):
                self.notify(text, once=True)
            _notified.add(name)

    def report(self, outcome: Outcome) -> None:
        """Has the cause printed if this rank proposed it, and records where it found this rank.

        That record goes to the store on a new thread, so that a slow store does not delay the
        abort.
        """
        assert outcome.cause
        if outcome.sender == self._rank and self._launcher and not self._launcher.is_refused:
            self._launcher.send(outcome)
        elif outcome.sender == self._rank:
            console.announce(render.failure(outcome.cause))
        here = self._status_source.brief()
        self._reporter = threads.background(
            lambda: self._report_stopped(outcome, here),
            threads.warn("the failure message", "it may leave out where the ranks were"),
            or_inline=True,
        )

    def _report_stopped(self, outcome: Outcome, here: RankStatus) -> None:
        """Puts this rank's position in the store. Without a launcher, the proposer prints them all.

        The length of a hold goes there too, so that a vote on a retry waits for this rank.
        """
        log = self._hurried_log
        prints = outcome.sender == self._rank and not self._launcher
        try:
            if held := async_raise.hold.bound:
                log.store.join("holds", {self._rank: str(math.ceil(held))})
            log.add_statuses("stopped", [here])
            if outcome.sender == LAUNCHER:
                log.decide(outcome, self._log.cursor)  # or the ranks' readers would stay blocked
            if prints or self._connection.serves_store:
                log.store.wait_for_count("stopped", log.size, _STOPPED_SECONDS)
            if prints and outcome.cause:
                console.say_more(render.stopped(outcome.cause, log.statuses("stopped").values()))
        except StoreError as error:
            debug.log("cannot say where the ranks were stopped: %s", error)

    def finish_report(self, seconds: float) -> None:
        """Waits up to `seconds` for the thread that `report` has started."""
        if self._reporter:
            self._reporter.wait(seconds)

    def leave_store(self) -> None:
        """Records that this rank is done with the store. A launcher's store needs no such care.

        After success, the process that serves the store stays until the others have left. If it
        exited first, their last requests would fail.
        """
        state = self._machine.state
        seconds = (
            0 if state.cause else min(self._connection.store_silence_seconds, _SERVER_STAYS_SECONDS)
        )
        if state.exit is BlockExit.INTERPRETER_EXIT:
            seconds = STORE_AFTER_FAILURE_SECONDS
        elif not state.outcome:
            return
        if self._launcher:
            return
        store = self._log.store.with_timeout(min(seconds, STORE_AFTER_FAILURE_SECONDS) + 0.5)
        with contextlib.suppress(StoreError):  # the store's server has not waited for us
            serves, size = self._connection.serves_store, self._log.size
            if serves and self._rank != 0:
                store.barrier("closed", self._rank, size, seconds)
                return
            if serves and seconds:
                # Rank 0 may only be taken for the server. It joins last, so that it has no more
                # requests to make when the real one leaves.
                store.wait_for_count("closed", size - 1, seconds)
            store.join("closed", {self._rank: ""})

    def stay_for_scripts_store(self) -> None:
        """Waits for the other ranks to finish, if this process serves the script's own TCPStore.

        It is called at the end of the script, since the store would go with this process.
        """

        def is_over() -> bool:
            has_failed = self._launcher and self._launcher.cause
            return bool(has_failed) or len(self._log.finished(True)) >= self._log.size

        if stores.is_served_here(self._connection.scripts_store):
            with contextlib.suppress(StoreError):  # we cannot tell, so we leave as under torchrun
                if not threads.poll(is_over, 1.0):
                    world.wake_closed()  # a peer may count on the error that our exit would give it
                    threads.poll(is_over, _SERVER_STAYS_SECONDS, 0.25)

    def wait_for_stopped_peers(self, seconds: float) -> None:
        """Waits, before a failed rank exits, until the peers that were stopped have closed too.

        The first rank to exit has torchrun signal the others, or takes the store with it. The wait
        goes on beyond `seconds` while a peer's own clean-up runs.
        """
        store = self._log.store.with_timeout(seconds)

        def all_have_closed() -> bool:
            return store.count("closed") >= store.count("stopped")

        with contextlib.suppress(StoreError):  # the store has gone, so a peer has exited already
            if not threads.poll(all_have_closed, seconds):
                self._hurried_log.wait_while_peers_clean_up(all_have_closed)


def _lost_store(error: StoreError) -> Cause:
    return Cause("lost", (), f"lost the store: {error}")
