"""Leads a drill from start to end, in the process of `adjourn drill`.

It runs the job undisturbed, plans the faults from that run, and runs the job again with them. If
the two differ in a way that chance could explain, a second undisturbed run tells whether the job
differs from itself in the same way.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adjourn._drill import compare, history, plan, remarks, verdict
from adjourn._drill.compare import Difference, Noise
from adjourn._drill.history import Stretch
from adjourn._drill.runs import Run, RunEnding, Runner
from adjourn._drill.verdict import Cost, FaultOutcome, Judge
from adjourn._model.cause import UsageError
from adjourn._os import console
from adjourn._probe.records import DrillRecord, Fault
from adjourn._report import words

SNAPSHOT_STEPS = 4
_FIRST_SILENCE_SECONDS = 1800.0  # a first start may prepare its data
_LEAST_SILENCE_SECONDS, _SILENCE_FACTOR = 60.0, 5
_QUIET_SECONDS = 30.0  # after which a log gets another line of progress


@dataclass(frozen=True)
class DrillRequest:
    """What the user asked for. `flags` go to `adjourn run`, and `program` has its arguments."""

    flags: list[str]
    program: list[str]
    steps: int
    has_standbys: bool
    longest_pause: float  # seconds that a fault may wait, given --progress-timeout
    has_several_nodes: bool
    shows_output: bool


@dataclass(frozen=True)
class DrillResult:
    """Everything that the drill reports, with one outcome for each fault that was made."""

    steps: int
    ranks: int
    is_kept: bool
    is_deterministic: bool
    outcomes: list[FaultOutcome]
    cost: Cost | None
    not_tested: list[str]
    notes: list[str]

    @property
    def is_exact(self) -> bool:
        return not any(each.difference for each in self.outcomes)


def _longest_silence(run: Run) -> float:
    """Returns the longest time in seconds that a run went without a new record."""
    times = [run.began, *(each.time for each in run.records)]
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)


@contextlib.contextmanager
def _progress(
    request: DrillRequest, name: str, steps: int, faults: Sequence[Fault] = ()
) -> Iterator[Callable[[list[DrillRecord]], None]]:
    """Yields a function that takes a run's records, and shows on stderr how far it has got.

    A terminal gets one line that changes. A log gets a line for each run and each fault.
    """
    is_terminal = sys.stderr.isatty() and not request.shows_output
    began, last_said, said_at = time.monotonic(), "", 0.0

    def show(found: list[DrillRecord]) -> None:
        nonlocal last_said, said_at
        stretches, now = history.by_fault(found), time.monotonic()
        news, done = name, stretches[-1].steps
        if made := len(stretches) - 1:
            news = f"fault {made} of {len(faults)}, {faults[made - 1].kind}"
        text = f"drill: {news}: {f'step {done} of {steps}' if done else 'starting'}"
        if is_terminal:
            print(f"\r{text} ({now - began:.0f} s)\x1b[K", end="", file=sys.stderr, flush=True)
        elif news != last_said or now > said_at + _QUIET_SECONDS:
            console.say(text)
            last_said, said_at = news, now

    try:
        yield show
    finally:
        if is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class Rehearsal:
    """One drill of one job, with `folder` as its scratch folder."""

    def __init__(self, request: DrillRequest, folder: Path) -> None:
        self._request = request
        self._runner = Runner(request.flags, request.program, folder, request.shows_output)
        self._config = replace(
            self._runner.config(), steps=request.steps, snapshot_steps=SNAPSHOT_STEPS
        )

    def run(self) -> DrillResult:
        """Makes all the runs and judges them. Raises `UsageError` if the drill cannot be made."""
        first = self._undisturbed("the undisturbed run")
        reference = Stretch(first.records)
        faults, skipped = plan.make(reference)
        if not faults:
            raise UsageError(
                f"the job ends after {words.count(reference.steps, 'step')}, which leaves no room "
                "for a fault. Let it train for longer."
            )
        run = self._with_faults(first, reference, faults)
        stretches = history.by_fault(run.records)
        if len(stretches) == 1:
            raise UsageError(
                f"the job's second run did not get to its first fault. {self._why(run)}"
            )
        problem = self._problem(run, reference, stretches[-1])
        others = [stretches[0]]
        judge = Judge(reference, noise := Noise(reference, others), faults, stretches)
        outcomes = judge.outcomes(problem)
        certain = {verdict.FAILS, verdict.HANGS, verdict.ANEW, compare.PLACE}
        if any(each.difference and each.difference.things[0] not in certain for each in outcomes):
            # The job may be nondeterministic in a way that its steps before the first fault have
            # not shown.
            others.append(Stretch(self._undisturbed("a second undisturbed run").records))
            problem = (
                problem
                if others[-1].steps == reference.steps
                else self._failure(run, stretches[-1])
            )
            judge = Judge(reference, noise := Noise(reference, others), faults, stretches)
            outcomes = judge.outcomes(problem)
        if not (judge.has_resumed or any(each.difference for each in outcomes)):
            raise UsageError(remarks.nothing_to_test(reference.steps, run))
        why = (
            "the run had ended by then." if problem else "the job did not get to that moment again."
        )
        skipped |= {fault.kind: why for fault in faults[len(outcomes) :]}
        has_rounded = judge.comparison.has_rounded
        counts = compare.other_schedule(stretches, reference)
        return DrillResult(
            reference.steps,
            len(reference.resumed),
            judge.is_kept,
            noise.is_deterministic,
            outcomes,
            verdict.cost(reference),
            remarks.not_tested(skipped, noise, has_rounded, self._request.has_several_nodes),
            remarks.notes(run, judge.is_kept, has_rounded, outcomes, counts),
        )

    def _undisturbed(self, name: str) -> Run:
        """Runs the job without faults. Raises `UsageError` if it fails or makes no visible step."""
        flags = ["--cold"] if self._request.has_standbys else []  # loading standbys would slow it
        with _progress(self._request, name, self._request.steps) as show:
            run = self._runner.run(self._config, flags, _FIRST_SILENCE_SECONDS, show)
        steps = Stretch(run.records).steps
        if run.ending is RunEnding.FAILED or (run.ending is RunEnding.SILENT and steps):
            raise UsageError(f"the job does not work even without a fault. {self._why(run)}")
        if run.ending is RunEnding.UNSEEN or not steps:
            raise UsageError(
                "the job has made no step that the drill can see. It needs a torch.optim optimizer "
                "whose step() is called outside of a CUDA graph. If the job has found its work "
                "done already, give it a new output folder."
            )
        return run

    def _with_faults(self, first: Run, reference: Stretch, faults: list[Fault]) -> Run:
        """Runs the job with the faults, under time limits that follow from the undisturbed run."""
        request, slowest = self._request, _longest_silence(first)
        pause = min(2 * slowest + 10, request.longest_pause) if request.has_standbys else 0.0
        # A job that has ended by itself does so again, unless its resume has lost count.
        steps = reference.steps + (first.ending is RunEnding.FINISHED)
        config = replace(self._config, steps=steps, faults=tuple(faults), standby_seconds=pause)
        silence = max(_LEAST_SILENCE_SECONDS, _SILENCE_FACTOR * slowest) + pause
        with _progress(request, "the run with faults", reference.steps, faults) as show:
            return self._runner.run(config, [], silence, show)

    def _why(self, run: Run) -> str:
        return remarks.why_it_failed(run, self._runner.fence)

    @staticmethod
    def _failure(run: Run, last: Stretch) -> Difference | None:
        """Returns a difference if the run hung or failed, or else None."""
        if run.ending is RunEnding.SILENT:
            return Difference(last.steps, (verdict.HANGS,), ())
        if run.ending in (RunEnding.FAILED, RunEnding.UNSEEN):
            return Difference(last.steps, (verdict.FAILS,), (), remarks.error(run))
        return None

    def _problem(self, run: Run, reference: Stretch, last: Stretch) -> Difference | None:
        """Returns a difference if the run hung, failed, or ended at the wrong step."""
        if (failure := self._failure(run, last)) or last.steps == reference.steps:
            return failure
        detail = "it ends without a further step"
        if last.steps > reference.steps:
            detail = f"it trains on after its {reference.steps} steps"
        elif last.steps:
            detail = f"it ends after {last.steps} of its {reference.steps} steps"
        return Difference(min(last.steps, reference.steps), (verdict.END,), (), detail)
