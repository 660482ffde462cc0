"""What `adjourn.keep()` saves at a fault, and what it costs. Name parts to run only those.

torchft and DLRover are used if `.venv-peers` exists, as `make bench-keep` sees to.
"""

import argparse

import psutil
from keep_costs import copies, failure, snapshots, step
from keep_recovery import CONTENDERS, TRAINER_CONTENDERS, recovery, trainer
from keep_traffic import folder, lora, replaced

SIZED = copies, failure, folder, replaced, lora
PARTS = {part.__name__: part for part in (trainer, recovery, snapshots, step, *SIZED)}
STATES_IN_A_JOB = 6.5  # at most: in two ranks with their gradients, in two copies, and for the rest


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    add("--under", nargs="+", choices=CONTENDERS | TRAINER_CONTENDERS, help="only these contenders")
    add(
        "--rounds",
        type=int,
        default=1,
        help="trainer, recovery: kills for each contender, in turns",
    )
    add(
        "--lost",
        type=int,
        default=25,
        help="trainer, recovery: steps from the checkpoint to the kill",
    )
    add("--tokens", type=int, default=256, help="trainer, recovery: in each rank's batch")
    add(
        "--tiny", action="store_true", help="trainer, recovery: a tiny untrained model, for a trial"
    )
    add(
        "--mmap",
        action="store_true",
        help="trainer, recovery: all load the checkpoint with mmap=True",
    )
    add("--training", type=int, default=200, help="snapshots: steps of distilgpt2")
    add("--steps", type=int, default=300, help="step: timed steps for each copy of a model")
    largest = int(psutil.virtual_memory().available / STATES_IN_A_JOB / 5e8) * 500
    add(
        "--megabytes",
        nargs="+",
        type=int,
        default=sorted({1000, max(largest, 1000)}),
        help="copies and all later parts: the state (default: 1000, and the largest that fits)",
    )
    add("--faults", type=int, default=3, help="copies, failure: kills in each job")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    counts = (
        options.rounds,
        options.lost,
        options.tokens,
        options.steps,
        options.faults,
        options.training,
    )
    if min(*counts, *options.megabytes) < 1:
        parser.error("counts and sizes must be at least 1")
    return options


if __name__ == "__main__":
    options = parse()
    print(f"{psutil.cpu_count()} cores", flush=True)
    for name in options.parts or PARTS:
        PARTS[name](options)
