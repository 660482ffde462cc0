"""A node that has asked the rendezvous for a place, and stands by for as long as there is none."""

import contextlib
import math

from adjourn._control.connections import StoreTimeout
from adjourn._launch.config import Job
from adjourn._launch.nodes import responder
from adjourn._launch.nodes.assignment import Assignment, EndedWithoutUs, NoAssignment, Node
from adjourn._launch.nodes.health import Health, left_out
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.spare_list import JobStatus, SpareList
from adjourn._launch.reporting import EventLog
from adjourn._model import events
from adjourn._model.cause import Cause
from adjourn._os import clock
from adjourn._os.threads import poll
from adjourn._torch import elastic
from adjourn._torch.preload import CompilerSetting

_LOOK_SECONDS = 0.05
_SLOW_LOOK_SECONDS = 0.5
_CHECK_AGAIN_SECONDS = 300.0


class Spare:
    def __init__(
        self,
        job: Job,
        rendezvous: ElasticRendezvous,
        spares: SpareList,
        health: Health,
        log: EventLog,
    ) -> None:
        self._job, self._rendezvous, self._spares = job, rendezvous, spares
        self._health, self._log = health, log
        self._looked_at = -math.inf
        self._has_stood_by = False
        self.guess: Assignment | None = None  # while it stands by: all but the node rank is right
        self.compiler: CompilerSetting | None = None  # as the job's ranks have imported it

    def wait(self, me: Node) -> JobStatus | None:
        """Until the job calls this node. None if elastic has given it a place instead."""
        try:
            news = self._wait(me)
        finally:
            self.guess = None
        self._log.is_aside = False
        self._health.cancel()
        self._spares.withdraw()
        return news

    def _wait(self, me: Node) -> JobStatus | None:
        joining = self._rendezvous.join(me)
        while True:
            has_answer = joining.wait(_LOOK_SECONDS)
            with contextlib.suppress(StoreTimeout):  # an outage may end
                if news := self._look(me):
                    return news
            if has_answer:
                try:
                    joining.result(0)
                    return None
                except Exception as error:
                    if elastic.is_rendezvous_closed(error):
                        news = self._spares.news()
                        raise EndedWithoutUs(news.cause if news else None) from None
                    if not (
                        elastic.is_rendezvous_timeout(error)
                        and self.guess
                        and self._spares.job_runs()
                    ):
                        raise
                joining = self._rendezvous.join(me)

    def _look(self, me: Node) -> JobStatus | None:
        if self.guess and (news := self._spares.news()):
            if news.has_ended:
                if self._rendezvous.server and (participants := self._rendezvous.participants):
                    poll(participants.have_closed, 1.0)  # which is node 0's last request to us
                raise EndedWithoutUs(news.cause)
            if news.roster.rank_of(me) is not None and news.is_swap:
                return news
        if clock.now() > self._looked_at + _SLOW_LOOK_SECONDS:
            self._looked_at = clock.now()
            if self.guess:
                self.compiler = self.compiler or self._spares.compiler()
                self._check_health()
            else:
                self._begin_if_full(me)
        return None

    def _begin_if_full(self, me: Node) -> None:
        news = self._spares.news()
        if not news or news.has_ended or news.roster.rank_of(me) is not None:
            return
        if len(news.roster.nodes) < self._job.rendezvous.max_nodes or not self._spares.job_runs():
            return
        self._rendezvous.is_quiet.set()
        self._spares.add(me)
        self._has_stood_by = self._log.is_aside = True
        nodes = news.roster.nodes
        alike = next((n for n, each in enumerate(nodes) if each.shape == me.shape), None)
        self._log.say(events.SPARE, f"the job has its {len(nodes)} nodes, so this one is a spare")
        if alike is None:
            self._log.say(
                events.NOTICE,
                f"warning: no node has this one's --role and {me.processes} rank(s), so it cannot "
                "take the place of one at once",
            )
        self.guess = Assignment(nodes, alike or 0, 0, 0, "", 0)

    def _check_health(self) -> None:
        """A spare that goes bad should be replaced before it is needed."""
        health = self._health
        if health.is_done() and health.problem:
            self._spares.withdraw()
            raise NoAssignment(left_out(health.problem), goes_on=True)
        if health.is_done() and clock.now() > health.began_at + _CHECK_AGAIN_SECONDS:
            health.begin()

    def refuse_second_job(self, nodes: tuple[Node, ...]) -> None:
        """Elastic drops nodes that cannot reach it, and then lets the spares meet by themselves."""
        news = self._spares.news()
        if not news or news.has_ended or any(news.roster.rank_of(n) is not None for n in nodes):
            return
        # Silence counts only for a spare. To any other node, the news may be of an old job.
        signs = {responder.RUNNING, responder.STOPPED, *([b""] if self._has_stood_by else [])}
        if not signs.isdisjoint(self._spares.ask(news.roster.nodes).values()):
            text = "the job's nodes have left the rendezvous, but may still be training"
            raise NoAssignment(Cause("lost", (), text), goes_on=True)
