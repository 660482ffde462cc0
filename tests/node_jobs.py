"""Pytest's process uses these helpers to start, signal and kill the nodes of a multi-node job."""

from harness import Job, free_port
from runner import send

kill_node = Job.kill_all


def static(run, source, *flags, ranks=(1, 1), host="127.0.0.1", before=None, **options):
    name, port = run.write(source), free_port()
    common = [f"--nnodes={len(ranks)}", f"--master-addr={host}", f"--master-port={port}", *flags]
    return [
        run.launch(
            *common,
            f"--node-rank={node}",
            name,
            ranks=count,
            before=before[node] if before else (),
            **options,
        )
        for node, count in enumerate(ranks)
    ]


def c10d(run, name, port, nodes, *flags, **options):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=7"]
    return run.launch(f"--nnodes={nodes}", *rendezvous, *flags, name, ranks=1, **options)


def signal_node(job, number):
    send(job.processes(), number)


def all_end_alike(jobs, status):
    for job in jobs:
        job.ends(status)
    assert all(job.report == jobs[0].report for job in jobs)
    return jobs[0].report
