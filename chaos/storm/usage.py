"""What node 0's launcher holds, which must not grow with the number of faults."""

import psutil
import torch

SAMPLES = 24
# The report lists every failure with its traceback, so the launcher has to remember those.
BYTES_FOR_EACH_FAULT, SPARE_BYTES = 4 << 10, 2 << 20


def listening_ports(processes):
    found = [each for process in processes for each in process.net_connections("tcp")]
    return {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}


def _store_keys(launcher):
    """In all its stores. It shares one more port with its responder."""
    ports = listening_ports([launcher]) - listening_ports(launcher.children())
    return sum(torch.distributed.TCPStore("127.0.0.1", port).num_keys() for port in ports)


def measure(job):
    """Call this while the job trains."""
    launcher = job.launcher_of(0)
    (folder,) = (each for each, record in job.records() if record.launcher.pid == launcher.pid)
    memory = launcher.memory_info()
    return {
        "memory": memory.rss - memory.shared,
        "descriptors": launcher.num_fds(),
        "threads": launcher.num_threads(),
        "files": sum(1 for _ in folder.rglob("*")),
        "store keys": _store_keys(launcher),
    }


def growth(samples, faults):
    """For each measure: its highest early value, its lowest late one, and whether that is flat.

    Each also depends on the moment, as on the retries in this attempt. The first samples are left
    out, since some things are made at the first fault of a kind.
    """
    quarter = len(samples) // 4
    for name in samples[0]:
        early = max(each[name] for each in samples[quarter : 2 * quarter])
        late = min(each[name] for each in samples[-quarter:])
        allowed = (SPARE_BYTES + BYTES_FOR_EACH_FAULT * faults) * (name == "memory")
        yield name, early, late, late <= early + allowed
