"""`adjourn drill` on GPUs. Each test prints its screen, which has the timings."""

import importlib.util

import pytest
from harness import SECONDS, TESTS
from machine import GPUS, IS_SIMULATED

CASES = TESTS / "cases" / "drill"


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        *(pytest.param(n, marks=pytest.mark.extra) for n in ["fsdp2", "transformers", "lightning"]),
    ],
)
def test_a_drill(run, name):
    command = ["--nproc-per-node=2", CASES / "kept_loop.py"]
    if name in ("transformers", "lightning"):  # these insist on a GPU for each rank
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
        command = [f"--nproc-per-node={min(GPUS, 2)}", "--keep", CASES / "trainers.py"]
    # On a real GPU, one of them times the restarts that users get.
    start_method = "spawn" if name == "ddp" and not IS_SIMULATED else "forkserver"
    job = run.command("drill", "--steps=18", f"--start-method={start_method}", *command, name)
    job.ends(0, SECONDS * (3 if IS_SIMULATED else 1)).says("All 8 recoveries were exact.")
    print(*(line for line in job.lines if not line.startswith("adjourn: ")), sep="\n")
