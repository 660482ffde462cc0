"""Words the sentences around a drill's table: why it could not be made, and what it has not shown.

This is pure, and called by `adjourn drill`.
"""

import re
import textwrap
from dataclasses import replace

from adjourn._drill import compare, fence, plan
from adjourn._drill.compare import Noise
from adjourn._drill.runs import Run, RunEnding
from adjourn._drill.verdict import FaultOutcome
from adjourn._model import render
from adjourn._probe import records
from adjourn._report import words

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


def error(run: Run) -> str:
    """Returns a run's error on one line: its cause if that is known, or else its last output."""
    text = run.output.decode(errors="replace").strip().rpartition("\n")[2]
    if cause := run.cause:
        text = replace(cause, host=None).headline
        text += f" with {cause.message}" if cause.kind == "exception" else ""
    return textwrap.shorten(render.printable(text), 160, placeholder=" ...")


def _warnings(run: Run) -> list[str]:
    """Returns the warnings of `keep()` in a run, without repeats that differ only in numbers."""
    said = [words.one_line(each) for each in run.notices if _KEEP_WARNS.search(each)]
    return sorted(
        {re.sub(r"\d+", "", each): each for each in reversed(said)}.values(), key=said.index
    )


def why_it_failed(run: Run, kind_of_fence: str) -> str:
    """Returns advice for a run that failed, and below it the job's error or its last lines."""
    text = run.output.decode(errors="replace")
    advice = "Mend that first."
    if run.ending is RunEnding.SILENT:
        advice = "It has stopped making steps. `--verbose` shows all of its output."
    elif "No space left" in text:
        advice = "All that it writes goes to TMPDIR. Set that to a folder with more room."
    elif _FENCE_ERRORS.search(text):
        advice = _FENCE_ADVICE[kind_of_fence]
    lines = [line for line in text.splitlines() if line.strip()][-_LINES_SHOWN:]
    if run.cause:
        lines = [error(run), *run.cause.detail.splitlines()[-_LINES_SHOWN:]]
    return "\n".join([advice, *render.indent(lines)])


def nothing_to_test(steps: int, run: Run) -> str:
    """Returns the message for a job that started from step 0 after every fault."""
    reason = (
        f"the job began anew after each fault, so it has no recovery to test in its first {steps} "
        "steps. Raise --steps until it has saved two checkpoints, or let it save more often, or "
        "use --keep or keep()."
    )
    return " ".join([reason, *_warnings(run)[:1]])


def not_tested(
    skipped: dict[str, str], noise: Noise, has_rounded: bool, has_several_nodes: bool
) -> list[str]:
    """Returns the items under "Not tested". `skipped` says why each missing fault was not made."""
    by_reason: dict[str, list[str]] = {}
    for kind in filter(skipped.__contains__, plan.KINDS):
        by_reason.setdefault(skipped[kind], []).append(kind)
    found = [f"{render.listed(kinds)}, since {why}" for why, kinds in by_reason.items()]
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
        found.append(f"{render.listed(names)}, which two undisturbed runs do not agree in.")
    if has_several_nodes:
        found.append("the job's other nodes, since the drill runs on this machine alone.")
    return [*found, "a lost node, a hang, and all that comes after these steps."]


def notes(
    run: Run,
    is_kept: bool,
    has_rounded: bool,
    outcomes: list[FaultOutcome],
    counts: tuple[str, str] | None,
) -> list[str]:
    """Returns remarks on things that the user should know, though they spoil no recovery.

    `counts` are those of a restarted scheduler and of the undisturbed one, if they differ.
    """
    found = _warnings(run)[:3]
    if is_kept and any(e.fault.kind == records.PREEMPTION and e.resumed == 0 for e in outcomes):
        found.append("A pre-emption loses all the work. Give --keep-folder, or folder= to keep().")
    if has_rounded:
        found.append(
            "After a restart, DDP adds its first gradients in another order, which changes their "
            "last bits. That is no fault of the script's."
        )
    if run.cause and run.ending is not RunEnding.FAILED:
        found.append(f"One restart failed, and the next one worked: {error(run)}")
    if counts and not any(each.difference for each in outcomes):
        found.append(
            f"A restarted scheduler has counted to {counts[0]}, where the undisturbed one is at "
            f"{counts[1]}. The rates were equal in these steps, but may differ later. Save and "
            "load its state_dict()."
        )
    return found
