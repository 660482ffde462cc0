"""The cores and the memory that standbys may take. No processes."""

import random

import pytest

from adjourn._launch.agent import standby_schedule
from adjourn._launch.agent.standby_schedule import Load, memory_suffices
from adjourn._os import memory
from adjourn._os.memory import Limit

MIB = 1 << 20


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 900 * MIB,
                "job/memory.current": 700 * MIB,
                "job/memory.stat": f"anon 1\nactive_file {60 * MIB}\ninactive_file {40 * MIB}",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/docker/seen-only-from-the-host",
            {
                "memory/memory.limit_in_bytes": 900 * MIB,
                "memory/memory.usage_in_bytes": 700 * MIB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
            },
        ),
    ],
)
def test_a_cgroups_limit_without_its_page_cache(tmp_path, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": cgroup}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.limits(tmp_path)[1:] == [Limit(900 * MIB, 300 * MIB)]


def test_standbys_leave_as_much_free_as_they_take():
    rng, verdicts = random.Random(0), set()
    for _ in range(1000):
        total = rng.randrange(1000, 10_000)
        free, size = rng.randrange(total), rng.randrange(1, total)
        fits = memory_suffices([Limit(1 << 40, 1 << 39), Limit(total, free)], 0, size)
        assert fits == (size <= free / 2 and free - size >= total / 10)
        # What was allowed to start is not dismissed for having started.
        assert fits == memory_suffices([Limit(total, free - size)], size, 0)
        verdicts.add(fits)
    assert verdicts == {True, False}


@pytest.mark.parametrize("seed", range(20))
def test_the_throttle_settles_on_the_idle_cores(seed):
    """On a model of a fair scheduler, with ranks that want a core each."""
    rng = random.Random(seed)
    cores = rng.choice([2, 4, 8])
    ranks, running = rng.randrange(1, cores + 3), rng.randrange(9)
    for _ in range(10):
        share = min(cores / (ranks + running), 1)
        load, idle = Load(share, 1 - share), max(cores - ranks - running, 0)
        running = min(
            standby_schedule.background_allowance([load] * running, [load] * ranks, idle), 8
        )
    assert running == max(cores - ranks, 0)


def test_ranks_that_sleep_hold_no_standby_back():
    assert (
        standby_schedule.background_allowance([Load(0.2, 0.8)], [Load(0.01, 0.1)] * 4, idle_cores=0)
        > 4
    )
