"""adjourn beside torchrun, in one run. `run.py NAME...` runs some of the benchmarks only."""

import statistics
import sys

from measure import BIN, HERE, Run

RANKS = 4
# Without this and --standalone, torchrun's restart meets stale keys and fails or hangs.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
LAUNCHERS = {"adjourn": [BIN / "adjourn", "run"], "torchrun": [BIN / "torchrun"]}


def launch(name, mode, faults=0, ranks=RANKS, script="job.py"):
    flags = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={faults}"]
    return Run([*LAUNCHERS[name], *flags, HERE / script, mode], faults=faults, env=FRESH_STORE)


def restart(name):
    """fault to first step, s"""
    with launch(name, "train", faults=15 if name == "adjourn" else 5) as run:
        return run.recoveries()


def teardown(name):
    """failure to all gone, s"""
    times = []
    for _ in range(5 if name == "adjourn" else 1):
        with launch(name, "busy") as run:
            times.append(run.finish(succeeds=False) - run.last("fault", 0))
    return times


BENCHMARKS = {function.__name__: function for function in (restart, teardown)}

if __name__ == "__main__":
    for key in sys.argv[1:] or BENCHMARKS:
        results = {name: BENCHMARKS[key](name) for name in LAUNCHERS}
        print(BENCHMARKS[key].__doc__)
        for name, values in results.items():
            median = statistics.median(values)
            ratio = median / statistics.median(results["adjourn"])
            print(
                f"  {name:10} {median:8.3f}  ({min(values):.3f} to {max(values):.3f})  {ratio:.1f}x"
            )
