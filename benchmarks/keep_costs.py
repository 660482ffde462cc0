"""What `keep()` costs: in a healthy step, for snapshots, for a restore, and at a failure."""

import contextlib
import itertools
import sys
import threading
from statistics import median

import psutil
from measure import ADJOURN, HERE, PEERS, Run, heading, row

MODELS = {"small": "two linear layers", "batchnorm": "53 BatchNorm layers"}
KINDS = {"weights": "weights only", "adamw": "weights and AdamW"}
COPIES = {
    "snapshot": "Snapshot",
    "pieces": "For comparison: memcpy in pieces of 4 MB",
    "new": "Snapshot into new pages",
    "remapped": "The first two snapshots after a restart",
    "restore": "Restore",
    "start": "`keep()` with nothing to restore",
}


PEAKS = "Most shared memory, in states", "Most memory of the whole job, in states"


@contextlib.contextmanager
def peak_memory():
    """Gives the most shared memory, and the most memory in all, that the machine takes meanwhile."""

    def taken():
        memory = psutil.virtual_memory()
        return memory.shared, memory.total - memory.available

    def watch():
        while not is_over.wait(0.1):
            peak[:] = (
                max(most, now - at) for most, now, at in zip(peak, taken(), first, strict=True)
            )

    first, peak, is_over = taken(), [0, 0], threading.Event()
    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        is_over.set()


def launch(script, *arguments, ranks, faults=0, env=None):
    """From the fork server, so that no standby loads beside what is timed."""
    flags = "--standalone", "--local-addr=127.0.0.1", "--start-method=forkserver"
    sizes = f"--nproc-per-node={ranks}", f"--max-restarts={faults}"
    return Run([*ADJOURN, *flags, *sizes, HERE / script, *arguments], faults=faults, env=env)


def milliseconds(seconds, digits=1):
    return f"{1000 * seconds:.{digits}f}"


def step(options):
    added = "`keep()` adds (ms)", "A second plain copy adds (ms)"
    heading("Model", "Ranks", "Loop", "A step (ms)", *added)
    for model, title in MODELS.items():
        for ranks, loop in itertools.product([1, 2], ["plain", "resume"]):
            with launch("keep_step_job.py", model, options.steps, loop, ranks=ranks) as run:
                run.finish()
                plain = run.values("plain")
                added = [
                    median(new - old for new, old in zip(run.values(name), plain, strict=True))
                    for name in ("kept", "control")
                ]
            row(title, ranks, loop, *(milliseconds(each, 2) for each in (median(plain), *added)))


def snapshots(options):
    """All time in `commit()` counts as theirs. The folder's is the launcher's, less its idle rate."""
    env = {"BENCH_TOKENS": str(options.tokens), "BENCH_TINY": "1" if options.tiny else ""}
    env |= {"BENCH_INTERVAL": "0", "BENCH_LOST": "0", "BENCH_CHECKPOINT": ""}
    download = "import keep_training; keep_training.make_model(cached=False)"
    with Run([sys.executable, "-c", download], env=env | {"RES_OPTIONS": ""}) as run:
        run.finish()
    with launch("keep_snapshot_job.py", options.training, ranks=2, env=env) as run:
        run.wait_for("began", 2)
        used = [sum(run.launchers[0].cpu_times()[:2])]
        for count in range(2, 2 * options.training + 1, 2):
            run.wait_for("ended", count)
            used.append(sum(run.launchers[0].cpu_times()[:2]))
        run.finish()
        commits = list(map(max, run.values("commit", 0), run.values("commit", 1)))
        ends = [each - run.last("began", 0) for each in run.values("ended", 0)]
    taken = [n for n, each in enumerate(commits) if each > 10 * median(commits) and n > 4]
    quiet = min(taken, default=len(commits))
    writing = used[-1] - used[0] - (used[quiet] - used[0]) * ends[-1] / ends[quiet - 1]
    highest = max((sum(commits[: n + 1]) / ends[n] for n in taken), default=0)
    heading(
        "Training (s)",
        "Snapshots (s)",
        "Share in `commit()`",
        "Highest so far",
        "The folder's CPU time",
    )
    shares = sum(commits) / ends[-1], highest, writing / ends[-1]
    row(
        f"{ends[-1]:.0f}",
        ", ".join(f"{commits[n]:.2f}" for n in taken),
        *(f"{each:.2%}" for each in shares),
    )


def report_copies(run, megabytes, kind, under):
    for name, title in COPIES.items():
        if times := run.values(name):
            memcpys = run.values(f"{name}.memcpy")
            ratios = [ours / memcpy for ours, memcpy in zip(times, memcpys, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one run"
            medians = milliseconds(median(times)), milliseconds(median(memcpys))
            row(megabytes, KINDS[kind], under, title, *medians, f"{median(ratios):.2f}x", spread)


def copies(options):
    heading("MB", "State", "Under", "Copy", "Time (ms)", "memcpy (ms)", "Multiple", "Range")
    for megabytes in options.megabytes:
        for kind in KINDS:
            job = "keep_copy_job.py", megabytes, kind
            with peak_memory() as peak, launch(*job, ranks=1, faults=options.faults) as run:
                run.finish()
                if run.values("checksum.before") != run.values("checksum.after")[1:]:
                    raise RuntimeError("keep() did not restore the state of the last commit")
                report_copies(run, megabytes, kind, "adjourn")
            for title, most in zip(PEAKS, peak, strict=True):
                most -= (title == PEAKS[1]) * 2e6 * min(megabytes, 1000)  # the memcpy's buffers
                row(
                    megabytes,
                    KINDS[kind],
                    "adjourn",
                    title,
                    "",
                    "",
                    f"{most / 1e6 / megabytes:.2f}x",
                    "",
                )
        if PEERS.exists():
            with Run([PEERS / "python", HERE / "keep_dlrover.py", megabytes]) as run:
                run.finish()
                report_copies(run, megabytes, "adamw", "DLRover")


def restarts(megabytes, mode, faults):
    """For each kill: the time until a new rank starts, and that of a memcpy just before it."""
    with launch("keep_failure_job.py", megabytes, mode, ranks=2, faults=faults) as run:
        for attempt in range(faults):
            run.wait_for("held", attempt + 1)
            run.wait_until_quiet()
            run.allow_fault(attempt)
        run.finish()
        if any(run.values("lost")):
            raise RuntimeError("keep() lost a committed step")
        kills = run.events("fault")
        return [min(run.values("started", n + 1)) - kill for n, kill in kills], run.values("memcpy")


def failure(options):
    """The save is seen from outside, as the time by which it delays the restart."""
    columns = "Kill to restart (ms)", "Without `keep()` (ms)", "The save (ms)", "memcpy (ms)"
    heading("MB", "Kill", *columns, "Multiple")
    for megabytes in options.megabytes:
        plain = median(restarts(megabytes, "plain", options.faults)[0])
        kills = zip(*restarts(megabytes, "keep", options.faults), strict=True)
        for number, (kept, memcpy) in enumerate(kills, 1):
            times = map(milliseconds, (kept, plain, kept - plain, memcpy))
            row(megabytes, number, *times, f"{(kept - plain) / memcpy:.1f}x")
