"""Pytest's process runs a plain script twice here: undisturbed, and with `--keep` and faults."""

import json
import os
import sys

import pytest
from harness import ADJOURN, BIN, SECONDS, TESTS, Bench, free_port
from runner import python_path

SCRIPTS = TESTS / "frameworks"


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


def environment(*apart, **more):
    """`apart` names the folders of packages that the Makefile installs beside the others."""
    folders = [BIN.parent / name for name in apart]
    if not all(each.exists() for each in folders):
        pytest.skip(
            f"needs {' and '.join(apart)}, which `make test-slow` or `make test-tools` installs"
        )
    return {
        "PYTHONPATH": python_path(SCRIPTS / "planned_faults", *folders),
        "PATH": os.pathsep.join([str(BIN), os.environ["PATH"]]),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **more,
    }


def beside(run, name):
    """A bench with another working folder, whose jobs the fixture still looks after."""
    (run.folder / name).mkdir()
    other = Bench(run.folder / name)
    other.jobs, other.start_method = run.jobs, run.start_method
    return other


def outputs(run, env, *benches):
    readers = [
        run.start(sys.executable, SCRIPTS / "outputs.py", b.folder, env=env) for b in benches
    ]
    for reader in readers:
        reader.ends(0)
    return [json.loads((each.folder / "outputs.json").read_text()) for each in benches]


def differences(first, second, path=""):
    if isinstance(first, list) and isinstance(second, list):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if str(first) == str(second) else [f"{path}: {first} is {second}"]
    keys = first | second
    return [e for k in keys for e in differences(first.get(k), second.get(k), f"{path}/{k}")]


def compare(run, program, faults, env, *flags, tool=None, expected=()):
    """Gives the kept job. `tool` gives the start of a command that starts torchrun itself."""
    calm, kept = beside(run, "undisturbed"), beside(run, "kept")
    flags = "--keep", f"--max-restarts={len(faults.split())}", "--restart-wait=0", *flags
    if tool:
        reference = calm.start(*tool(), *program, env=env | {"SKIP_SHUTDOWN": "1"})
        command = *ADJOURN, "as-torchrun", *flags, *tool(), *program
        job = kept.start(*command, env=env | {"FAULTS": faults})
    else:
        torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"
        torchrun += f"--master-port={free_port()}", "--nproc-per-node=2"
        reference = calm.start(*torchrun, *program, env=env | {"SKIP_SHUTDOWN": "1"})
        job = kept.launch(*flags, *program, env=env | {"FAULTS": faults})
    reference.ends(0, 2 * SECONDS)
    job.ends(0, 3 * SECONDS).says(f"restarting ({len(faults.split())} of")
    job.never_says("not exact", "internal error in", "is not kept", "is refused")
    wanted, got = outputs(run, env, calm, kept)
    assert wanted.keys() >= set(expected) and all(wanted[name] for name in expected), wanted.keys()
    found = differences(wanted, got)
    assert not found, "\n".join([*found[:30], job.output])
    return job
