"""Running one attempt after another, until one is final or this node has no place any more."""

import time
from dataclasses import dataclass

from adjourn._launch.agent import conclusion, failures
from adjourn._launch.agent.across_attempts import AcrossAttempts
from adjourn._launch.agent.attempt import AttemptLoop
from adjourn._launch.agent.failures import ExitDiagnosis
from adjourn._launch.agent.file_timers import FileTimers
from adjourn._launch.agent.output import Logs
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Assignment, EndedWithoutUs, Membership, NoAssignment
from adjourn._launch.nodes.health import Health
from adjourn._launch.nodes.multi_node import MultiNode
from adjourn._launch.reporting import EventLog
from adjourn._model import cause as causes
from adjourn._model import report
from adjourn._model.report import AttemptResult
from adjourn._os import console
from adjourn._torch import preload


@dataclass
class Attempts:
    job: Job
    events: EventQueue
    membership: Membership
    health: Health
    starter: Starter
    logs: Logs
    timers: FileTimers
    log: EventLog
    previous: Assignment | None = None

    def run(self, processes: int, results: list[AttemptResult]) -> None:
        carried = AcrossAttempts(self.log, spares=self.membership.spares)
        signals = self.events.signals
        try:
            if self.job.rendezvous.max_nodes > 1:
                preload.load_torch()  # for the rendezvous
            assignment = None if signals else self.membership.first(processes)
            while assignment:
                assignment = self._run_one(assignment, carried, results)
        except EndedWithoutUs as end:
            self.log.is_aside = True
            results.append(AttemptResult(end.cause, ended=time.time()))
            why = f": {end.cause}" if end.cause else ""
            return console.say(f"the job has ended without this node{why}")
        except NoAssignment as refusal:
            assert refusal.cause
            # A node's loss is known to all. A rendezvous that fails may be this node's matter.
            shared = self.previous if refusal.cause.ranks else None
            self.log.is_aside |= refusal.goes_on
            results.append(conclusion.between_attempts(self.log, refusal.cause, shared))
            if refusal.goes_on and isinstance(self.membership, MultiNode):
                carried.kept.close()  # it is out of date, so it must not be written anywhere
                self.starter.dismiss_standbys()
                return self.membership.forming.serve_until_the_end()
        last = results[-1].cause if results else None
        if signals and (not results or (last and last.kind != "interrupt")):
            interrupt = causes.interrupted(signals[0])
            results.append(conclusion.between_attempts(self.log, interrupt, None))
        if last := results[-1].cause:
            for problem in carried.kept.write_folders(signals):
                cause = causes.unsaved(problem, after=last)
                results.append(conclusion.between_attempts(self.log, cause, None))
        else:
            carried.kept.finish()

    def _run_one(
        self, assignment: Assignment, carried: AcrossAttempts, results: list[AttemptResult]
    ) -> Assignment | None:
        """Gives the next."""
        started, starter, membership = time.time(), self.starter, self.membership
        failures.add_attempt(self.log, assignment, self.previous)
        following = None if self.job.cold else membership.following(assignment)
        starter.start(assignment, following, self.logs)
        diagnosis = ExitDiagnosis(starter.ranks)
        if not results:
            preload.load_torch()  # while the ranks import it too
        assignment = membership.with_store(assignment)
        self.timers.enforce(assignment, starter.ranks)
        attempt = AttemptLoop(self.job, assignment, self.events, starter, diagnosis, carried)
        new, self.previous = attempt.run(), assignment
        results += report.with_times(new, started, [*attempt.ends, time.time()])
        cause, seconds = new[-1].cause, attempt.seconds_of_work
        pids = {each.pid for r in starter.ranks for each in (r.process, r.connected) if each}
        self.health.after_attempt(assignment, cause, seconds, pids)
        following = membership.next(assignment, cause, assignment.attempts + len(new), seconds)
        if assignment.node_rank == 0 and (following or not cause):
            carried.kept.advise(bool(self.job.keep), has_succeeded=not cause)
        return following
