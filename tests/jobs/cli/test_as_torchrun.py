"""`adjourn as-torchrun`, for tools that start torchrun themselves."""

import signal
import sys

import pytest
from tuning_jobs import environment

FAILS_ONCE = """
    dist.init_process_group("gloo")
    say("has", *sys.argv[1:], "and", os.environ["ROLE_NAME"])
    if (rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, "0"):
        raise ValueError("the first cause")
    dist.barrier()
"""
THEIRS = [
    "--standalone",
    "--nproc_per_node=2",
    "--max_restarts",
    "0",
    "--role=tuner",
    "train.py",
    "--role",
    "x",
]
CALLS = (
    "import sys, torch.distributed.run as torchrun; torchrun.run(torchrun.parse_args(sys.argv[1:]))"
)


@pytest.mark.parametrize(
    "tool",
    [
        ["sh", "-c", 'torchrun "$@"; exit $?', "sh"],
        pytest.param([sys.executable, "-m", "torch.distributed.run"], marks=pytest.mark.slow),
        pytest.param([sys.executable, "-c", CALLS], marks=pytest.mark.slow),
    ],
    ids=["command", "module", "function"],
)
def test_adjourn_run_stands_in_for_a_tools_torchrun(run, tool):
    run.write(FAILS_ONCE)
    flags = "--max-restarts=1", "--start-method=forkserver"
    job = run.command("as-torchrun", *flags, *tool, *THEIRS, env=environment()).ends(0)
    job.says(
        "rank 1 (host",
        "ValueError: the first cause",
        "restarting (1 of 1)",
        "has --role x and tuner",
    )


def test_files_in_the_tools_folder_hide_no_module_from_the_launcher(run, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text("print('has trained')")
    for name in "adjourn", "signal":
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')")
    tool = "sh", "-c", 'cd "$0" && torchrun --standalone train.py', str(folder)
    # Without the `sitecustomize` of `environment()`, which would import the real ones first.
    path = {"PATH": environment()["PATH"]}
    run.command("as-torchrun", *tool, env=path).ends(0).says("has trained")


@pytest.mark.slow
def test_sigterm_reaches_the_launcher_through_a_tool_that_calls_torchrun(run):
    run.write('say("waits"); time.sleep(600)')
    job = run.command("as-torchrun", sys.executable, "-c", CALLS, *THEIRS).wait_for("waits", 2)
    job.send(signal.SIGTERM).ends(143)


def test_as_torchrun_needs_a_command(run):
    run.command("as-torchrun", "--keep").ends(2).says("needs a command")
    run.command("as-torchrun", "no-such-tool").ends(2).says("'no-such-tool' is not an executable")
    run.command("as-torchrun", "--keep-every=0", "true").ends(2).says("a positive whole number")
