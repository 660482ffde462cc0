"""adjourn beside its peers, in one run. `run.py NAME...` runs some of the benchmarks only.

Peers other than torchrun are used if `.venv-peers` exists, as `make bench` sees to.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import node_death
import psutil
from measure import ADJOURN, BIN, HERE, PEERS, Run
from runner import free_port, poll, run_command

FORKING = "adjourn, fork server"
LAUNCHERS = {
    "adjourn": ADJOURN,
    FORKING: [*ADJOURN, "--start-method=forkserver"],
    "torchrun": [BIN / "torchrun"],
    "ft_launcher": [
        PEERS / "ft_launcher",
        "--monitor-interval=0.01",
        "--ignore-missing-fault-tol-cfg",
    ],
}
BOTH = "adjourn", "torchrun"


def launch(name, mode="early", faults=0, ranks=4, script="job.py", restarts=None):
    flags = [
        "--standalone",
        f"--nproc-per-node={ranks}",
        f"--max-restarts={faults if restarts is None else restarts}",
    ]
    return Run([*LAUNCHERS[name], *flags, HERE / script, mode], faults=faults)


def peer(name, under=(PEERS / "python",), faults=15):
    return Run([*under, HERE / "peers.py", name, 4], faults=faults)


def recoveries(run):
    with run:
        return run.recoveries()


def settled(run, **options):
    with run:
        return run.settled_recoveries(**options)


def restart():
    """Fault to first step (s)"""
    quick = {
        FORKING: lambda: launch(FORKING, faults=15),
        "adjourn, in process": lambda: launch(
            "adjourn", faults=15, script="retry_job.py", restarts=0
        ),
    }
    if PEERS.exists():
        torchrun = PEERS / "torchrun", "--nproc-per-node=4"
        quick |= {
            "NVIDIA inprocess": lambda: peer(
                "nvidia_inprocess", [*torchrun, f"--master-port={free_port()}"]
            ),
            "torchft": lambda: peer("torchft"),
            "tuned fork server": lambda: peer("fork_server"),
        }
    times = {name: [] for name in ["adjourn", "floor: kill and release", *quick]}
    for _ in range(4):  # in turns, since a machine's speed drifts by more than they differ
        times["adjourn"] += settled(launch("adjourn", "settled", faults=4))
        times["floor: kill and release"] += recoveries(peer("release", [sys.executable], 4))
        for name, begin in quick.items():
            times[name] += recoveries(begin())
    yield from times.items()
    yield "adjourn, standbys not ready", recoveries(launch("adjourn", faults=5))
    yield "torchrun", settled(launch("torchrun", "settled", faults=5))
    if PEERS.exists():
        yield "ft_launcher", recoveries(launch("ft_launcher", faults=3))


def beside_torchrun(mode, script, **options):
    times = {name: [] for name in BOTH}
    for _ in range(2):  # in turns, as above
        for name, faults in zip(BOTH, (4, 2), strict=True):
            times[name] += settled(launch(name, mode, faults, script=script), **options)
    return times.items()


def killed():
    """The same, for a rank killed while its peers wait (s)"""
    return beside_torchrun("killed", "job.py", pause=2)


def lightning():
    """The same, opening as a Lightning script (s)"""
    return beside_torchrun("settled", "lightning_job.py")


def transformers():
    """The same, opening as a transformers script (s)"""
    return beside_torchrun("settled", "transformers_job.py")


def setup():
    """The same, with `standby()` below 8 s of set-up (s)"""
    return beside_torchrun("settled", "setup_job.py", pause=25)  # a sleeping standby is quiet too


def teardown():
    """Failure to all gone, busy survivors (s)"""

    def once(name):
        with launch(name, "busy") as run:
            return run.finish(succeeds=False) - run.last("fault", 0)

    yield "adjourn", [once("adjourn") for _ in range(3)]
    yield "torchrun", [once("torchrun")]


def launches(ranks):
    def once(name):
        with launch(name, ranks=ranks, restarts=1) as run:
            run.finish()
            return run.last("step", 0) - run.began

    times = {name: [] for name in ("adjourn", FORKING, "torchrun")}
    for _ in range(5):
        for name, values in times.items():
            values.append(once(name))
    return times.items()


def start_one():
    """Launch to first step, one rank (s)"""
    return launches(1)


def start():
    """Launch to first step, four ranks (s)"""
    return launches(4)


def megabytes(run, ranks):
    run.wait_for("ready", ranks)
    return sum(process.memory_full_info().pss for process in run.processes()) / 1e6


def memory():
    """Memory of 8 ranks (MB, PSS)"""
    for title, name, restarts in [
        ("adjourn", "adjourn", 0),
        ("adjourn, with standbys", "adjourn", 1),
        (FORKING, FORKING, 1),
        ("torchrun", "torchrun", 1),
    ]:
        with launch(name, "idle", ranks=8, restarts=restarts) as run:
            run.wait_for("ready", 8)
            run.wait_until_quiet()
            yield title, [megabytes(run, 8)]
            run.finish()


def nodes():
    """The same, on two nodes (s)"""
    for name, faults in zip(BOTH, (7, 3), strict=True):
        flags = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--max-restarts={faults}",
            "--rdzv-backend=c10d",
        ]
        flags += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        command = [*LAUNCHERS[name], *flags, HERE / "job.py", "settled"]
        yield name, settled(Run(command, command, faults=faults))


def spare():
    """A node's death to first step, with a spare (s)"""
    rows = {
        "adjourn": (ADJOURN,),
        "adjourn, node 0": (ADJOURN, 0),
        "torchrun": (LAUNCHERS["torchrun"],),
    }
    if PEERS.exists():
        rows["ft_launcher"] = (LAUNCHERS["ft_launcher"],)
    times = {name: [] for name in rows}
    for _ in range(3):  # in turns, as above
        for name, arguments in rows.items():
            times[name].append(node_death.seconds(*arguments))
    return times.items()


def slowdown():
    """Four ranks that keep every core busy, while their standbys load and afterwards."""
    with launch("adjourn", "steady", restarts=1) as run:
        run.wait_for("ready", 4)
        began = time.monotonic()
        poll(run.standbys_are_ready, 900, interval=20)
        ready = time.monotonic()
        time.sleep(60)
        moments = [moment for _, moment in run.events("round")]
        run.finish()
    rounds = list(itertools.pairwise(moments))
    during = statistics.median(end - start for start, end in rounds if end < ready)
    after = statistics.median(end - start for start, end in rounds if start > ready)
    print(
        f"\nOn busy cores, standbys were ready within {ready - began:.0f} s, and steps took {during / after:.2f}x as long meanwhile"
    )


def growth():
    print("\n| Ranks | Launch (s) | Restart (s) | Memory (MB) |\n|---|---|---|---|")
    for ranks in 4, 16, 64:
        with launch(FORKING, "idle", faults=3, ranks=ranks) as run:
            size, times = megabytes(run, ranks), run.recoveries()
            print(
                f"| {ranks} | {run.last('step', 0) - run.began:.1f} | {statistics.median(times):.2f} | {size:.0f} |"
            )


def check(command, seconds, **options):
    status, output = run_command(command, seconds, **options)
    if status != 0:
        raise RuntimeError(f"the status of {command} is {status}:\n{output}")


def show(command, seconds):
    """The command prints a table of its own."""
    print(flush=True)
    check(command, seconds, cwd=Path.cwd(), stdout=None, stderr=None)


def overhead():
    show([*ADJOURN, "--nproc-per-node=2", HERE / "watch.py"], 300)


def marker():
    test = "import pytest, torch\n@pytest.mark.ranks(3)\n@pytest.mark.parametrize('n', range(20))\n"
    test += "def test(n): torch.distributed.all_reduce(torch.ones(n + 1))\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_small.py").write_text(test)
        began = time.monotonic()
        check([BIN / "pytest", "-q"], 300, cwd=folder)
    print(f"\nTwenty 3-rank tests under pytest: {time.monotonic() - began:.1f} s")


def scale():
    show([sys.executable, HERE / "scale.py"], 600)


def keep():
    show([sys.executable, HERE / "keep.py"], 1800)


def plot(rows, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for name, values in sorted(rows.items(), key=lambda row: -statistics.median(row[1])):
        median = statistics.median(values)
        spread = [[median - min(values)], [max(values) - median]]
        axes.errorbar(
            median, name, xerr=spread, fmt="o", color="purple" if "adjourn" in name else "grey"
        )
    axes.set(xscale="log", xlabel="seconds from a fault to the next first step (median and range)")
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=100)


TABLE = restart, killed, lightning, transformers, setup, nodes, spare
TABLE += teardown, start_one, start, memory
OTHERS = slowdown, growth, overhead, marker, scale, keep

if __name__ == "__main__":
    print(
        f"{psutil.cpu_count()} cores\n\n| Measure | Under | Median | Range | torchrun takes |\n|---|---|---|---|---|"
    )
    for benchmark in TABLE + OTHERS:
        if sys.argv[1:] and benchmark.__name__ not in sys.argv[1:]:
            continue
        rows = dict(benchmark() or ())
        for index, (name, values) in enumerate(rows.items()):
            median, title = statistics.median(values), "" if index else benchmark.__doc__
            ratio = statistics.median(rows["torchrun"]) / median
            digits = 3 if median < 1 else 1
            spread = (
                f"{min(values):.{digits}f} to {max(values):.{digits}f}"
                if len(values) > 1
                else "one run"
            )
            print(
                f"| {title} | {name} | {median:.{digits}f} | {spread} | {ratio:.1f}x |", flush=True
            )
        if benchmark is restart:
            (HERE.parent / "build").mkdir(exist_ok=True)
            plot(rows, HERE.parent / "build" / "recovery.png")
