"""The course of a drill: an undisturbed run, one with faults, and a third if those two differ."""

import itertools
import re
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from adjourn._drill import compare, fence, history, plan, verdict
from adjourn._drill.compare import Difference, Noise
from adjourn._drill.history import Stretch
from adjourn._drill.progress import Progress
from adjourn._drill.runs import Ending, Run, Runner
from adjourn._drill.verdict import Cost, Judge, Outcome
from adjourn._model import render
from adjourn._model.cause import UsageError
from adjourn._probe import records
from adjourn._probe.records import Config, Fault
from adjourn._report import words

SNAPSHOT_STEPS = 4
_FIRST_SILENCE_SECONDS = 1800.0  # a first start may prepare its data
_LEAST_SILENCE_SECONDS, _SILENCE_FACTOR = 60.0, 5
_LINES_SHOWN = 12
_FENCE_ERRORS = re.compile(
    "Read-only file system|Permission denied|cross-device link|resource busy|Value too large"
)
_FENCE_ADVICE = {
    fence.LAYERS: "The job may have met the fence around your files. Give it a new output folder "
    "below the working folder.",
    fence.COPY: "Without namespaces, the fence around your files lets the job write only below "
    "the working folder, by relative paths, and over no file of more than 1 MiB. Give it a new "
    "output folder there.",
}
_KEEP_WARNS = re.compile(r"not exact|warning: keep\(\)|--keep[: ]")


@dataclass(frozen=True)
class Request:
    flags: list[str]
    program: list[str]
    steps: int
    has_standbys: bool
    longest_pause: float  # that the user's timeouts allow
    has_several_nodes: bool
    shows_output: bool


@dataclass(frozen=True)
class Result:
    steps: int
    ranks: int
    is_kept: bool
    is_deterministic: bool
    outcomes: list[Outcome]
    cost: Cost | None
    not_tested: list[str]
    notes: list[str]

    @property
    def is_exact(self) -> bool:
        return not any(each.difference for each in self.outcomes)


def _error(run: Run) -> str:
    """The job's own words, on one line."""
    text = run.output.decode(errors="replace").strip().rpartition("\n")[2]
    if cause := run.cause:
        text = replace(cause, host=None).headline
        text += f" with {cause.message}" if cause.kind == "exception" else ""
    return textwrap.shorten(render.printable(text), 160, placeholder=" ...")


def _warnings(run: Run) -> list[str]:
    """What `keep()` has said itself, once for all steps."""
    said = [words.one_line(each) for each in run.notices if _KEEP_WARNS.search(each)]
    return sorted(
        {re.sub(r"\d+", "", each): each for each in reversed(said)}.values(), key=said.index
    )


def _longest_silence(run: Run) -> float:
    times = [run.began, *(each.time for each in run.records)]
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)


class Rehearsal:
    def __init__(self, request: Request, folder: Path, progress: Progress) -> None:
        self._request, self._progress = request, progress
        self._runner = Runner(request.flags, request.program, folder, request.shows_output)
        self._config = replace(
            self._runner.config(), steps=request.steps, snapshot_steps=SNAPSHOT_STEPS
        )

    def hold(self) -> Result:
        """Raises `UsageError` if the drill cannot be made."""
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
            # The job may have chance in it that its first steps have not shown.
            others.append(Stretch(self._undisturbed("a second undisturbed run").records))
            problem = (
                problem
                if others[-1].steps == reference.steps
                else self._failure(run, stretches[-1])
            )
            judge = Judge(reference, noise := Noise(reference, others), faults, stretches)
            outcomes = judge.outcomes(problem)
        if not (judge.has_resumed or any(each.difference for each in outcomes)):
            raise UsageError(self._nothing_to_test(reference, run))
        why = (
            "the run had ended by then." if problem else "the job did not get to that moment again."
        )
        skipped |= {fault.kind: why for fault in faults[len(outcomes) :]}
        return Result(
            reference.steps,
            len(reference.resumed),
            judge.is_kept,
            noise.is_deterministic,
            outcomes,
            verdict.cost(reference),
            self._not_tested(skipped, reference, noise, judge.comparison.has_rounded),
            _notes(run, reference, stretches, judge, outcomes, noise),
        )

    def _undisturbed(self, name: str) -> Run:
        flags = ["--cold"] if self._request.has_standbys else []  # their loading would slow it
        with self._progress.of(name, self._request.steps, ()) as show:
            run = self._runner.run(self._config, flags, _FIRST_SILENCE_SECONDS, show)
        steps = Stretch(run.records).steps
        if run.ending is Ending.FAILED or (run.ending is Ending.SILENT and steps):
            raise UsageError(f"the job does not work even without a fault. {self._why(run)}")
        if run.ending is Ending.UNSEEN or not steps:
            raise UsageError(
                "the job has made no step that the drill can see. It needs a torch.optim optimizer "
                "whose step() is called outside of a CUDA graph. If the job has found its work "
                "done already, give it a new output folder."
            )
        return run

    def _with_faults(self, first: Run, reference: Stretch, faults: list[Fault]) -> Run:
        request, slowest = self._request, _longest_silence(first)
        pause = min(2 * slowest + 10, request.longest_pause) if request.has_standbys else 0.0
        # A job that has ended by itself does so again, unless its resume has lost count.
        steps = reference.steps + (first.ending is Ending.FINISHED)
        config: Config = replace(
            self._config, steps=steps, faults=tuple(faults), standby_seconds=pause
        )
        silence = max(_LEAST_SILENCE_SECONDS, _SILENCE_FACTOR * slowest) + pause
        with self._progress.of("the run with faults", reference.steps, faults) as show:
            return self._runner.run(config, [], silence, show)

    def _why(self, run: Run) -> str:
        text = run.output.decode(errors="replace")
        advice = "Mend that first."
        if run.ending is Ending.SILENT:
            advice = "It has stopped making steps. `--verbose` shows all of its output."
        elif "No space left" in text:
            advice = "All that it writes goes to TMPDIR. Set that to a folder with more room."
        elif _FENCE_ERRORS.search(text):
            advice = _FENCE_ADVICE[self._runner.fence]
        lines = [line for line in text.splitlines() if line.strip()][-_LINES_SHOWN:]
        if run.cause:
            lines = [_error(run), *run.cause.detail.splitlines()[-_LINES_SHOWN:]]
        return "\n".join([advice, *render.indent(lines)])

    @staticmethod
    def _failure(run: Run, last: Stretch) -> Difference | None:
        if run.ending is Ending.SILENT:
            return Difference(last.steps, (verdict.HANGS,), ())
        if run.ending in (Ending.FAILED, Ending.UNSEEN):
            return Difference(last.steps, (verdict.FAILS,), (), _error(run))
        return None

    def _problem(self, run: Run, reference: Stretch, last: Stretch) -> Difference | None:
        if (failure := self._failure(run, last)) or last.steps == reference.steps:
            return failure
        detail = "it ends without a further step"
        if last.steps > reference.steps:
            detail = f"it trains on after its {reference.steps} steps"
        elif last.steps:
            detail = f"it ends after {last.steps} of its {reference.steps} steps"
        return Difference(min(last.steps, reference.steps), (verdict.END,), (), detail)

    @staticmethod
    def _nothing_to_test(reference: Stretch, run: Run) -> str:
        return " ".join(
            [
                "the job began anew after each fault, so it has no recovery to test in its first "
                f"{reference.steps} steps. Raise --steps until it has saved two checkpoints, or "
                "let it save more often, or use --keep or keep().",
                *_warnings(run)[:1],
            ]
        )

    def _not_tested(
        self, skipped: dict[str, str], reference: Stretch, noise: Noise, has_rounded: bool
    ) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for kind in filter(skipped.__contains__, plan.KINDS):
            by_reason.setdefault(skipped[kind], []).append(kind)
        found = [f"{words.listed(kinds)}, since {why}" for why, kinds in by_reason.items()]
        if has_rounded or not noise.is_deterministic:
            why = "such rounding adds up" if has_rounded else "the job is not deterministic"
            found.append(
                "the weights after the first step of each restart, the evaluations and the saved "
                f"files, since {why}."
            )
        unstable = [records.BATCH, records.DRAWS, records.RATE]
        if noise.is_deterministic:
            unstable = [compare.EVALUATION, compare.FILE]
        if names := [each for each in unstable if each in noise.facts]:
            found.append(f"{words.listed(names)}, which two undisturbed runs do not agree in.")
        nodes = ", since the drill runs on this machine alone" * self._request.has_several_nodes
        found.append(
            f"a lost node, a hang, and all that comes after these {reference.steps} steps{nodes}."
        )
        return found


def _notes(
    run: Run,
    reference: Stretch,
    stretches: list[Stretch],
    judge: Judge,
    outcomes: list[Outcome],
    noise: Noise,
) -> list[str]:
    notes = _warnings(run)[:3]
    if judge.is_kept and any(
        e.fault.kind == records.PREEMPTION and e.resumed == 0 for e in outcomes
    ):
        notes.append("A pre-emption loses all the work. Give --keep-folder, or folder= to keep().")
    if judge.comparison.has_rounded:
        notes.append(
            "After a restart, DDP adds its first gradients in another order, which changes their "
            "last bits. That is no fault of the script's."
        )
    if run.cause and run.ending is not Ending.FAILED:
        notes.append(f"One restart failed, and the next one worked: {_error(run)}")
    is_sound = not any(each.difference for each in outcomes)
    if is_sound and (counts := compare.other_schedule(stretches, reference)):
        notes.append(
            f"A restarted scheduler has counted to {counts[0]}, where the undisturbed one is at "
            f"{counts[1]}. The rates were equal in these steps, but may differ later. Save and "
            "load its state_dict()."
        )
    return notes
