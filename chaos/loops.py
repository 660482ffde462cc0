"""This program runs generated training loops with `keep()`, and stops each at seeded moments.

Each loop must end with the weights, rates, counters and files of an undisturbed run.
"""

import argparse
import collections
import concurrent.futures
import re
import sys
import time

import psutil
from loop_programs import Program
from runner import CHAOS, Runner, kill, python_path, tree

FAULTS, SECONDS = 3, 300
# Since a wrong word teaches users to ignore the right ones, these count too.
ALARM = re.compile(r"not exact|warning: keep\(\)|internal error")
TRUE = re.compile(r"is not finite|its parameters have changed since commit")  # of these faults


def alarms_in(text):
    if "fault: NaN" in text:  # which may have struck a step that ran for the second time
        text = re.sub(r"not exact: step \d+ differs from its first run in its gradients", "", text)
    return [line for line in text.splitlines() if ALARM.search(line) and not TRUE.search(line)]


def follow(launcher, top):
    """Strikes when a rank asks for it. Gives the attempt whose launcher was killed, if any."""
    due = time.monotonic() + SECONDS
    while not launcher.has_ended() and time.monotonic() < due:
        for request in top.glob("kill *"):
            _, victim, attempt = request.name.split()
            request.unlink()
            below = tree(launcher.process)[1:]
            if victim == "launcher":
                launcher.process.kill()  # alone, because its keeper must end the rest
                launcher.wait(SECONDS)
                left = psutil.wait_procs(below, SECONDS)[1]
                return None if left else int(attempt)
            kill([each for each in below if (top / f"rank-{attempt}-{each.pid}").exists()])
        time.sleep(0.01)
    return None


def play(seed, start_method):
    """Gives the verdict and the output. A job whose launcher is killed is queued again."""
    program, killed_in = Program(seed), -1
    with Runner() as runner:
        (script := runner.folder / "train.py").write_text(program.text)
        settings = {"LOOP_SEED": seed, "LOOP_FAULTS": FAULTS, "LOOP_TURNS": program.turns}
        settings |= {"PYTHONPATH": python_path(CHAOS), "OMP_NUM_THREADS": 1}
        flags = f"--nproc-per-node={program.ranks}", f"--max-restarts={FAULTS}", "--restart-wait=0"
        command = sys.executable, "-m", "adjourn", "run", f"--start-method={start_method}", *flags
        while killed_in is not None:
            settings |= {"LOOP_FIRST_ATTEMPT": killed_in + 1, "LOOP_HAS_FOLDER": program.has_folder}
            launcher = runner.start([*command, script], settings, cwd="work")
            killed_in = follow(launcher, runner.folder)
        status, text, left = launcher.process.poll(), runner.output, runner.survivors()
    if status != 0 or left or text.count("RIGHT") != program.ranks:
        return "wrong", text
    return "right, with an alarm" if alarms_in(text) else "right", text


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
    counts, faults = collections.Counter(), collections.Counter()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(play, seeds, [options.start_method] * len(seeds))
        for seed, (verdict, output) in zip(seeds, outcomes, strict=True):
            counts.update([verdict, *["restart"] * output.count("adjourn: restarting")])
            counts["repeat"] += sum("repeated" in line for line in output.splitlines())
            faults.update(re.findall(r"fault: ([\w ]+)", output))
            if verdict != "right":
                print(f"seed {seed} is {verdict}:\n{output}", flush=True)
    print(
        f"{counts['right']} of {len(seeds)} programs are right, {counts['wrong']} wrong, and "
        f"{counts['right, with an alarm']} right with an alarm. "
        f"Of {counts['restart']} restarts, {counts['repeat']} repeated committed steps."
    )
    print("Faults:", ", ".join(f"{count} {kind}" for kind, count in faults.most_common()))
    sys.exit(counts["right"] != len(seeds))


if __name__ == "__main__":
    main()
