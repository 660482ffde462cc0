"""Generated training loops with `keep()`, each stopped at random moments.

Each must end with the weights, rates, counters and files of an undisturbed run.
"""

import argparse
import collections
import concurrent.futures
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kept import kill_tree
from loop_programs import Program

FAULTS, SECONDS = 3, 300
# Since a wrong word teaches users to ignore the right ones, these count too.
ALARMS = "not exact", "warning: keep()", "internal error"


def play(seed, start_method):
    """Gives the verdict and the job's output."""
    program = Program(seed)
    with tempfile.TemporaryDirectory() as temporary:
        script, log, folder = (Path(temporary, name) for name in ("train.py", "log", "work"))
        script.write_text(program.text)
        folder.mkdir()
        settings = {"LOOP_SEED": seed, "LOOP_FAULTS": FAULTS, "LOOP_TURNS": program.turns}
        settings |= {"PYTHONPATH": Path(__file__).parent.absolute(), "OMP_NUM_THREADS": 1}
        flags = f"--nproc-per-node={program.ranks}", f"--max-restarts={FAULTS}", "--restart-wait=0"
        command = sys.executable, "-m", "adjourn", "run", f"--start-method={start_method}", *flags
        with open(log, "w") as output:
            launcher = subprocess.Popen(
                [*command, script],
                cwd=folder,
                env=os.environ | {name: str(value) for name, value in settings.items()},
                stdout=output,
                stderr=output,
            )
        try:
            status = launcher.wait(SECONDS)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill_tree(launcher)
        text = log.read_text()
    if status != 0 or text.count("RIGHT") != program.ranks:
        return "wrong", text
    return "right, with an alarm" if any(each in text for each in ALARMS) else "right", text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    parser.add_argument("--start-method", default="forkserver")
    parser.add_argument("--show", action="store_true", help="print the scripts, and run none")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show:
        return print("\n".join(Program(seed).text for seed in seeds))
    counts = collections.Counter()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(play, seeds, [options.start_method] * len(seeds))
        for seed, (verdict, output) in zip(seeds, outcomes, strict=True):
            counts.update([verdict, *["restart"] * output.count("adjourn: restarting")])
            counts["repeat"] += sum("repeated" in line for line in output.splitlines())
            if verdict != "right":
                print(f"seed {seed} is {verdict}:\n{output}", flush=True)
    print(
        f"{counts['right']} of {len(seeds)} programs are right, {counts['wrong']} wrong, and "
        f"{counts['right, with an alarm']} right with an alarm. "
        f"Of {counts['restart']} restarts, {counts['repeat']} repeated committed steps."
    )
    sys.exit(counts["right"] != len(seeds))


if __name__ == "__main__":
    main()
