"""The counters of cgroup v2, from files as the kernel lays them out."""

from adjourn._os import memory


def test_the_counter_is_the_nearest_and_the_limit_is_the_lowest(tmp_path):
    files = {
        "proc/7/cgroup": "0::/job/step/task",
        "sys/fs/cgroup/job/memory.max": "1048576",
        "sys/fs/cgroup/job/memory.peak": "1048000",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.events": "oom 5\noom_kill 2\noom_group_kill 0",
        "sys/fs/cgroup/job/step/task/cgroup.procs": "7",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cgroup = memory.cgroup_of(7, tmp_path)
    assert (cgroup.name, memory.oom_kills(cgroup)) == ("step", 2)
    assert memory.usage(cgroup) == (1048576, 1048000, False)
