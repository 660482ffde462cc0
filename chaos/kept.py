"""This program runs a job that uses `keep()` through seeded kills and exceptions.

No committed step may be lost, or one for each fault with snapshots. The probe of `adjourn drill`
records the job, and its comparison must find every step, evaluation and saved file equal to those
of a run without `keep()`, bit for bit.
"""

import argparse
import random
import sys
import time
from pathlib import Path

from runner import CHAOS, Runner, events_in, free_port

from adjourn._control.variables import DRILL_VARIABLE
from adjourn._drill import history, screen
from adjourn._drill.compare import Comparison, Noise
from adjourn._model import codec
from adjourn._probe.records import DrillConfig, Reader

# What the launcher imports for its fork server, since that would be most of a restart.
FRAMEWORKS = {
    "lightning": ["lightning", "torchdata.stateful_dataloader"],
    "trainer": ["transformers.trainer"],
    "accelerate": ["accelerate", "torchdata.stateful_dataloader"],
}
PRELOADING = """
import sys
sys.path.append({folder!r})
import launchers
launchers.preload(*{modules!r})
launchers.shorten_exits()
from adjourn._cli import main
sys.exit(main(sys.argv[1:]))
"""
FORMS = "ddp", "accumulate", "fsdp2", "hsdp", "ddp-gpu", "fsdp2-gpu", "hsdp-gpu", *FRAMEWORKS
SILENCE_SECONDS = 180


class Storm(Runner):
    def __init__(self, options):
        super().__init__(options.folder)
        self.options = options
        self.random = random.Random(options.seed)
        self.losses = sorted(self.random.sample(range(options.faults), options.lost_nodes))
        name = options.form if options.form in FRAMEWORKS else "job"
        self.script = [CHAOS / f"kept_{name}.py", options.form]

    def launch(self, *words, place="kept"):
        """`place` is the folder in which the job runs, and leaves the drill's records."""
        options, work = self.options, self.folder / place
        settings = {"KEPT_SEED": options.seed, "KEPT_FAULTS": options.faults}
        settings |= {"KEPT_NODE_LOSSES": self.losses, "PYTHONWARNINGS": "ignore"}
        # A node with one rank would get more threads than the reference run, and add up otherwise.
        settings["OMP_NUM_THREADS"] = 1
        settings[DRILL_VARIABLE] = codec.encode(DrillConfig(str(work)))
        program = "-m", "adjourn"
        if options.form in FRAMEWORKS and options.start_method == "forkserver":
            program = "-c", PRELOADING.format(folder=str(CHAOS), modules=FRAMEWORKS[options.form])
        command = [sys.executable, *program, "run", "--start-method", options.start_method]
        return self.start([*command, *words], settings, cwd=place)

    def events(self):
        return events_in(self.folder / "kept" / "steps.log")

    def wait(self, is_over):
        """The job may take any time, as long as it prints something every SILENCE_SECONDS."""
        size, since = 0, time.monotonic()
        while not is_over():
            if self.log.stat().st_size != size:
                size, since = self.log.stat().st_size, time.monotonic()
            self.require(time.monotonic() < since + SILENCE_SECONDS, "the job hangs")
            time.sleep(0.02)

    def require(self, condition, complaint):
        if not condition:
            sys.exit(f"{self.output[-6000:]}\nFAILED: {complaint}")

    def finish(self, *launchers):
        self.wait(lambda: all(each.has_ended() for each in launchers))
        self.require(not any(each.process.returncode for each in launchers), "the job has failed")
        self.require(not (left := self.survivors()), f"{left} survived the job")

    def run_on_one_node(self, flags):
        self.finish(self.launch("--nproc-per-node", self.options.ranks, *flags, *self.script))

    def run_on_two_nodes(self, flags):
        endpoint = f"127.0.0.1:{free_port()}"
        flags += ["--nnodes=2", "--nproc-per-node", self.options.ranks // 2, "--node-timeout=4"]
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint", endpoint, "--rdzv-id=1"]
        settings = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4,is_host="
        first = self.launch(*flags, f"{settings}1", *self.script)
        second = self.launch(*flags, f"{settings}0", *self.script)
        for attempt in self.losses:

            def is_training(attempt=attempt):
                self.require(not first.has_ended(), "the job has ended early")
                commits = [e for e in self.events() if e[:2] == [attempt, "committed"]]
                return len(commits) > 2 * self.options.ranks

            self.wait(is_training)
            time.sleep(self.random.uniform(0, 0.1))
            second.kill_all()
            second = self.launch(*flags, f"{settings}0", *self.script)
        self.finish(first, second)

    def judge(self):
        """Gives the committed steps that were lost."""
        events, lost = self.events(), 0
        allowed = 1 if "fsdp2" in self.options.form else 0
        for attempt, step in {a: step for a, event, step in events if event == "resumed"}.items():
            earlier = [(a, step) for a, event, step in events if a < attempt]
            missing = max(earlier, default=(0, 0))[1] - step
            self.require(missing <= allowed, f"attempt {attempt} has lost {missing} steps")
            lost += max(missing, 0)
        self.require(events[-1][0] == self.options.faults, f"{events[-1][0]} restarts")
        self.compare(steps=events[-1][2])
        self.require("not exact" not in self.output, "it says: not exact")
        return lost

    def compare(self, steps):
        ranks = self.options.ranks
        self.finish(self.launch("--nproc-per-node", ranks, *self.script, steps, place="reference"))
        reference = history.Stretch(Reader(self.folder / "reference").read())
        lives = history.by_life(Reader(self.folder / "kept").read())
        finals = [each for each in reference.saves if each.path.startswith("final") and each.parts]
        is_whole = len(finals) == ranks and lives[-1].steps == reference.steps == steps
        self.require(is_whole, "the drill's records do not reach the last step")
        comparison = Comparison(reference, Noise(reference, []), lives)
        for index in range(len(lives)):
            difference, _ = comparison.first_difference(index)
            self.require(not difference, difference and screen.describe(difference))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FORMS, nargs="?", default="ddp")
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--lost-nodes", type=int, default=0, help="of the faults, on two nodes")
    parser.add_argument("--start-method", default="forkserver")
    parser.add_argument("--folder", type=Path, help="a new one for the logs, which then stay")
    options = parser.parse_args()
    options.ranks += options.ranks % 2 if options.lost_nodes or "hsdp" in options.form else 0
    if options.folder:
        options.folder.mkdir()
    with Storm(options) as storm:
        flags = ["--max-restarts", options.faults, "--restart-wait=0"]
        (storm.run_on_two_nodes if options.lost_nodes else storm.run_on_one_node)(flags)
        lost = storm.judge()
        steps = storm.events()[-1][2]
    print(f"{options.faults} faults in {steps} steps: {lost} committed steps lost, weights equal")


if __name__ == "__main__":
    main()
