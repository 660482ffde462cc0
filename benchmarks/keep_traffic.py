"""How many bytes `keep()` moves, and how fast: to the folder, to a new node, and under LoRA."""

import sys
from statistics import median

import psutil
from keep_costs import launch, milliseconds
from measure import ADJOURN, HERE, Run, free_port, heading, row

WRITERS = {
    "keep": "`keep()`'s last save",
    "plain": "A plain parallel write",
    "dcp": "`dcp.save`",
    "dcp-threads": "`dcp.save` with 8 threads",
}
RANKS_A_NODE = 4
STATES_ON_TWO_NODES = 16  # one in each rank, two copies on each node, and room for the rest


def folder(options):
    heading("MB", "Writer", "Time (ms)", "Multiple of the plain write", "Range")
    for megabytes in options.megabytes:
        with Run([sys.executable, HERE / "keep_folder_job.py", megabytes]) as run:
            run.finish()
            for name, title in WRITERS.items():
                times = run.values(name)
                ratios = [a / b for a, b in zip(times, run.values("plain"), strict=True)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                row(megabytes, title, milliseconds(median(times)), f"{median(ratios):.2f}x", spread)


def replaced(options):
    """Two nodes and a spare on loopback. All that crosses it meanwhile counts as received."""
    heading("MB", "Ranks on the new node", "Received (MB)", "Multiple of the state", "Restore (s)")
    most = int(psutil.virtual_memory().available / STATES_ON_TWO_NODES / 1e8) * 100
    for megabytes in sorted({min(each, most) for each in options.megabytes}):
        flags = [
            *("--nnodes=2", f"--nproc-per-node={RANKS_A_NODE}", "--max-restarts=1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=7"),
            *("--local-addr=127.0.0.1", "--start-method=forkserver"),
        ]
        job = HERE / "keep_replaced_job.py", megabytes
        host, other = ([*ADJOURN, *flags, f"--rdzv-conf=is_host={n}", *job] for n in (1, 0))
        with Run(host, other) as run:
            run.wait_for("held", 2 * RANKS_A_NODE)
            doomed = run.jobs[-1]
            run.start(other, run.env)
            run.wait_until_quiet()
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_recv
            run.note("fault", 0, 0)
            doomed.kill_all()
            run.jobs.remove(doomed)
            run.finish()
            received = (psutil.net_io_counters(pernic=True)["lo"].bytes_recv - before) / 1e6
            if len({*run.values("checksum")}) != 1:
                raise RuntimeError("keep() did not restore the state of the last commit")
            seconds = f"{max(run.values('restore', 1)):.1f}"
        row(megabytes, RANKS_A_NODE, f"{received:.0f}", f"{received / megabytes:.2f}x", seconds)


def lora(options):
    sizes = "Adapters and AdamW (MB)", "A later copy (MB)", "Its file (MB)", "Multiple"
    heading("Frozen (MB)", *sizes, "The first snapshot (ms)", "A later one (ms)")
    for megabytes in options.megabytes:
        with launch("keep_lora_job.py", megabytes, ranks=1) as run:
            run.finish(succeeds=False)
            (trained,), (copy,) = run.values("trained"), run.values("copy")
            file = max(each.stat().st_size for each in run.folder.glob("kept/*-weights-*"))
            first, *later = run.values("snapshot")
        cells = (f"{each / 1e6:.1f}" for each in (trained, copy, file))
        times = milliseconds(first), milliseconds(median(later))
        row(megabytes, *cells, f"{max(copy, file) / trained:.2f}x", *times)
