"""A slice of `make chaos`, and hostile surroundings."""

import os
import pty
import socket
import subprocess
import sys

import pytest
from harness import BIN, ROOT, until


@pytest.mark.slow
def test_a_seeded_slice_of_the_storm(run):
    job = run.start(sys.executable, ROOT / "chaos" / "storm", "plain", "--faults=15")
    job.ends(0, seconds=240).says("15 faults: no hang")


@pytest.mark.slow
def test_a_seeded_slice_of_the_storm_with_keep_on_several_nodes(run):
    words = "kept", "--nodes=3", "--faults=32", "--healthy=1"
    job = run.start(sys.executable, ROOT / "chaos" / "storm", *words)
    job.ends(0, seconds=400).says("32 faults: no hang", "store keys", "no false alarm")


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        ("ValueError('x' * 100_000_000)", "characters ...]"),
        ("type('Rude', (Exception,), {'__str__': lambda self: 1 / 0})()", "Rude"),
        (r"ValueError('\x1b[2J\x1b]0;title\x07\r\x9b\udcff')", r"\x1b[2J"),
    ],
)
def test_an_exception_that_is_hard_to_print(run, error, shown):
    job = run.adjourn(
        f"""
        dist.init_process_group("gloo")
        if rank == 1:
            raise {error}
        dist.barrier()
        """
    )
    job.ends(1).says("failed at train.py:4", shown).never_says("\x1b", "\x07", "\r", "\x9b")
    assert job.cause["ranks"] == [1] and len(job.output) < 20_000


@pytest.mark.slow
def test_control_characters_in_a_ranks_own_output_are_left_alone(run):
    job = run.adjourn(r"say('\x1b[2J\x07\r\x9b')", ranks=1)
    job.ends(0).says("\x1b[2J\x07\r\x9b")


@pytest.mark.slow
def test_output_that_is_not_utf8_passes_through_tee(run):
    flags = "--tee=3", "--log-dir=logs", "--log-line-prefix-template=${hostname}:${rank} "
    job = run.adjourn(r"os.write(1, b'\xff\xfe no newline')", *flags).ends(0)
    assert socket.gethostname().encode() + b":1 \xff\xfe no newline\n" in job._log.read_bytes()


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--tee=3 --log-dir=logs"])
def test_a_reader_that_goes_away(run, flags):
    name = run.write("dist.init_process_group('gloo')\nfor line in range(50_000): print(line)")
    command = (
        f"{BIN}/adjourn run --nproc-per-node=2 --report=report {flags} {name} 2>&1 | head -n 1"
    )
    run.start("sh", "-c", command).ends(0)
    # With --tee the ranks write to files, and the job has no reason to fail.
    assert ('"ok"' if flags else "BrokenPipeError") in (run.folder / "report").read_text()


@pytest.mark.slow
def test_a_terminal_that_is_closed(run):
    ours, theirs = pty.openpty()
    source = "dist.init_process_group('gloo'); open(f'ready{rank}', 'w'); time.sleep(600)"
    job = run.adjourn(
        source, before=["setsid", "--ctty", "--wait"], stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    until(lambda: len(list(run.folder.glob("ready*"))) == 2, "the ranks")
    os.close(ours)
    assert job.ends(129).report["outcome"] == "interrupted"


@pytest.mark.slow
def test_a_full_disk_loses_neither_the_cause_nor_the_report(run):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a private mount needs root")
    (run.folder / "full").mkdir()
    fill = (
        'mount -t tmpfs -o size=4k none full && head -c 4096 /dev/zero > full/ballast && exec "$@"'
    )
    before = ["unshare", "--mount", "sh", "-c", fill, "sh"]
    flags = ["--log-dir=full/logs", "--tee=3", "--report=full/report", "--max-restarts=1"]
    job = run.adjourn("assert rank == 0, 'bad batch'", *flags, before=before).ends(1)
    job.says(
        "bad batch", "restarting", "cannot write the report", "No space left", '"exit_code": 1'
    )


@pytest.mark.slow
def test_with_the_documented_setting_the_name_server_is_not_asked(run):
    if subprocess.run("unshare --mount --net ip link", shell=True, capture_output=True).returncode:
        pytest.skip("a private network needs root and iproute2")
    (run.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    name = run.write("with adjourn.process_group(): dist.barrier()")
    listener = f"""
        import select, socket, subprocess
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))
        subprocess.run(["{BIN}/adjourn", "run", "--nproc-per-node=2", "{name}"], check=True)
        print("asked:", bool(select.select([server], [], [], 0)[0]))
    """
    isolate = 'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    command = sys.executable, run.write(listener, "listener.py", prelude="")
    job = run.start(
        "unshare",
        "--mount",
        "--net",
        "sh",
        "-c",
        isolate,
        "sh",
        *command,
        env={"RES_OPTIONS": "attempts:0"},
    )
    assert job.ends(0).lines == ["asked: False"]
