"""The ranks of one attempt on this machine: which process is which, and where each is."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._launch.agent.rank import Holder, Rank
from adjourn._model import log_entries
from adjourn._model.rank_status import FINISHED, WAITING, RankStatus
from adjourn._model.stragglers import REPORT_SECONDS
from adjourn._model.timeouts import Timeouts
from adjourn._os import clock, processes
from adjourn._os.processes import Process
from adjourn._os.threads import never, poll

_ANSWER_SECONDS = 0.3
_numbers = itertools.count()


class Ranks:
    def __init__(
        self,
        numbers: Iterable[int],
        folder: str,
        timeouts: Timeouts,
        others_may_join: Callable[[], bool] = never,
    ) -> None:
        """`others_may_join`: whether a process that is no rank may know where the store is."""
        self.folder, self._others_may_join = folder, others_may_join
        # A key is never used twice, since a late message about the last attempt's ranks may come.
        self.by_key = {str(next(_numbers)): Rank(n, timeouts) for n in numbers}

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.by_key.values())

    def on(self, channel: Channel) -> Rank | None:
        for rank in self:
            if rank.channel is channel or any(h.channel is channel for h in rank.displaced):
                return rank
        return None

    def with_pid(self, pid: int) -> Rank | None:
        return next((r for r in self if r.process and r.process.pid == pid and not r.gone), None)

    def idle(self, grace: float = REPORT_SECONDS + 0.5) -> float | None:
        """Seconds since any completed a collective. None unless one has an open group."""
        known = (rank.activity.idle(grace) for rank in self if rank.channel and not rank.gone)
        return min((seconds for seconds in known if seconds is not None), default=None)

    def greet(
        self, hello: messages.Hello, channel: Channel, is_member: Callable[[Process], bool]
    ) -> Rank | None:
        """Accept the sender as that rank. We are going to signal it, so it must be the job's."""
        rank = next((rank for rank in self if rank.number == hello.rank), None)
        if rank is None:
            return None
        pid, process = channel.peer_pid(), rank.process
        if not (process and process.pid == pid):  # which may have exited while we imported torch
            process = Process.find(pid)
            if not (process and is_member(process)):
                return None
        # A helper that the rank has started inherits its environment, but not its place.
        if (above := rank.connected) and above != process and above.is_alive():
            if not hello.displaces or rank.init or not processes.descends_from(process, above):
                return None
            rank.displaced.append(Holder(rank.channel, above, rank.main_thread, rank.stack_file))
        name = os.path.basename(hello.stack_file)
        path = name and os.path.join(self.folder, name)
        rank.give_to(Holder(channel, process, hello.main_thread, path))
        return rank

    def probe(self, purpose: str) -> list[RankStatus]:
        """Where each rank is. Blocks, so it runs beside the loop that receives the answers."""
        number, with_stacks = next(_numbers), purpose != log_entries.FIRST_PROBE
        asked = []
        for rank in self:
            if (channel := rank.channel) and not rank.gone:
                if channel.has_room():  # or questions would pile up for a rank that reads none
                    channel.send(messages.RankStatusRequest(number, with_stacks))
                asked.append(rank)
        poll(lambda: all(number in rank.answers for rank in asked), _ANSWER_SECONDS, 0.005)
        answers = {rank.number: rank.answers.pop(number, None) for rank in self}
        silent = [rank for rank in asked if with_stacks and not answers[rank.number]]
        starts = {rank.number: rank.request_stack() for rank in silent if not rank.is_paused}
        due = time.monotonic() + 0.1
        others_may_join = purpose == log_entries.INIT_PROBE and self._others_may_join()

        def snapshot(rank: Rank) -> RankStatus:
            if rank.gone:
                return RankStatus(rank.number, FINISHED)
            start = starts.get(rank.number)
            found = answers[rank.number] or rank.silent_snapshot(start, due - time.monotonic())
            if rank.is_in_init and not (rank.is_guarded or rank.is_paused):  # it cannot say so
                found = replace(found, state=WAITING, waited=clock.now() - rank.init_since)
            if purpose != log_entries.INIT_PROBE:
                return replace(found, wait_share=rank.activity.wait_share)
            if (init := rank.init) and others_may_join:
                init = replace(init, admits_others=True)
            return replace(found, rank=rank.number, init=init)

        return [snapshot(rank) for rank in self]
