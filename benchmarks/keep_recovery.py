"""keep.py calls this file to time each contender from a kill until it is past the fatal step."""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

from measure import ADJOURN, BIN, HERE, LIMIT_SECONDS, PEERS, Run, heading, row
from runner import poll

INTERVAL = 50  # steps between checkpoints
CONTENDERS = {
    "torchrun": "torchrun",
    "adjourn": "adjourn alone",
    "keep": "adjourn, `standby()`, `keep()` and `resume()`",
    "torchft": "torchft",
}
TRAINER_CONTENDERS = {"trainer-torchrun": "torchrun", "trainer-keep": "`adjourn run --keep`"}
PHASES = "Start-up", "Group and DDP", "Checkpoint", "Restore"
TRAINER_PHASES = "Start-up and group", "Model and Trainer", "DDP and checkpoint", "Restore"
# Restarts are left after the kill, so new standbys load during the recovery, as in a real job.
FLAGS = "--standalone", "--local-addr=127.0.0.1", "--max-restarts=3"


def launch(contender, env):
    if contender == "torchft":
        command = [PEERS / "torchrun", *FLAGS, "--nproc-per-node=1", HERE / "keep_torchft.py"]
        return Run([*command, 0], [*command, 1], env=env)
    launcher = [BIN / "torchrun"] if contender.endswith("torchrun") else ADJOURN
    if contender in TRAINER_CONTENDERS:
        flags = [*FLAGS, "--nproc-per-node=2", *["--keep"] * (contender == "trainer-keep")]
        return Run([*launcher, *flags, HERE / "keep_trainer_job.py"], env=env)
    env = {**env, "BENCH_KEEP": "1" if contender == "keep" else ""}
    return Run([*launcher, *FLAGS, "--nproc-per-node=2", HERE / "keep_job.py"], env=env)


def kill_once(contender, env, fatal):
    """Each phase ends when the slowest rank is through it, so the phases add up to the total."""
    with launch(contender, env) as run:
        run.wait_for("held", 2)
        if contender in ("adjourn", "keep", "trainer-keep"):
            if not poll(run.standbys_are_ready, LIMIT_SECONDS, interval=1):
                raise RuntimeError("the standbys never got ready")
        run.wait_until_quiet()
        run.allow_fault(0)
        run.finish()
        if len(run.values("built", 1)) > 2:
            raise RuntimeError(f"{contender} restarted more than once")
        ends = "built", "wrapped", "loaded", "restored", f"began{fatal}", f"ended{fatal}"
        moments = [run.last("fault", 0), *(run.last(name, 1) for name in ends)]
        steps = [run.last(f"ended{n}", 0) - run.last(f"began{n}", 0) for n in range(1, fatal)]
        return {
            "total": moments[-1] - moments[0],
            "phases": [end - start for start, end in itertools.pairwise(moments)],
            "repeated": fatal - int(run.last("first", 1)),
            "step": statistics.median(steps),
            "weights": run.values("weights"),
        }


def report(results, first_phases):
    labels, columns = (
        CONTENDERS | TRAINER_CONTENDERS,
        (*first_phases, "Repeated steps", "The step itself"),
    )
    totals = {name: [kill["total"] for kill in kills] for name, kills in results.items()}
    heading("Under", "Kill to past the step (s)", "torchrun takes", *columns, "A healthy step")
    peer = next((each for name, each in totals.items() if name.endswith("torchrun")), None)
    for name, kills in results.items():
        median = statistics.median(totals[name])
        total = f"{median:.2f}"
        if len(kills) > 1:
            total += f" ({min(totals[name]):.2f} to {max(totals[name]):.2f})"
        ratio = f"{statistics.median(peer) / median:.1f}x" if peer else ""
        phases = zip(*(kill["phases"] for kill in kills), strict=True)
        cells = [f"{statistics.median(values):.2f}" for values in phases]
        cells[columns.index("Repeated steps")] += f" ({max(k['repeated'] for k in kills)} steps)"
        step = statistics.median(kill["step"] for kill in kills)
        row(labels[name], total, ratio, *cells, f"{step:.2f}")


def check_weights(results):
    checksums = {
        name: {f"{int(value):08x}" for kill in kills for value in kill["weights"]}
        for name, kills in results.items()
    }
    if len(set.union(*checksums.values())) != 1:
        sys.exit(f"The final weights differ. Their CRC-32 under each contender: {checksums}")
    print(f"\nThe final weights are equal on all ranks of: {', '.join(results)}", flush=True)


def trainer(options):
    """The script is one for transformers' Trainer, and has no line for adjourn."""
    names = [each for each in options.under or () if each in TRAINER_CONTENDERS]
    compare(options, names or TRAINER_CONTENDERS, TRAINER_PHASES)


def recovery(options):
    usual = [name for name in CONTENDERS if name != "torchft" or PEERS.exists()]
    compare(options, [each for each in options.under or () if each in CONTENDERS] or usual, PHASES)


def compare(options, names, phases):
    if options.lost >= INTERVAL:
        sys.exit(f"--lost must be below {INTERVAL}, the number of steps between checkpoints.")
    results = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint.pt")
        env = {
            "BENCH_CHECKPOINT": str(checkpoint),
            "BENCH_INTERVAL": str(INTERVAL),
            "BENCH_LOST": str(options.lost),
            "BENCH_TOKENS": str(options.tokens),
            "BENCH_TINY": "1" if options.tiny else "",
            "BENCH_MMAP": "1" if options.mmap else "",
            "TMPDIR": folder,  # torchrun leaves its log folders behind
        }
        online = {**env, "RES_OPTIONS": ""}  # it may have to download the model
        with Run([sys.executable, HERE / "keep_training.py"], env=online) as run:
            run.finish()
        print(
            f"\n{'A tiny model' if options.tiny else 'distilgpt2'} on 2 ranks, with"
            f" {options.tokens} tokens a rank in each step and a checkpoint of"
            f" {checkpoint.stat().st_size / 1e6:.0f} MB. Rank 1 is killed {options.lost} steps after it.",
            flush=True,
        )
        for _ in range(options.rounds):  # in turns, since a machine's speed drifts
            for name, kills in results.items():
                kills.append(kill_once(name, env, fatal=1 + options.lost))
    report(results, phases)
    check_weights(results)
