"""What GPUs and which NCCL backend the tests have."""

import os
import re

import pytest
import torch
from harness import PRELUDE, TESTS

CASES = TESTS / "cases" / "nccl"
GPUS = torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0
IS_SIMULATED = "libsimgpu" in os.environ.get("LD_PRELOAD", "")
IS_LEGACY = torch.__version__ < "2.16"

# Where a result rests on what the rig assumes of NCCL, it must hold under both of these too.
ASSUMPTIONS = {
    "milder": {"SIMGPU_ABORT": "own", "SIMGPU_DESTROY": "local"},
    "harsher": {"SIMGPU_NETWORK": "1", "SIMGPU_SPIN": "1", "SIMGPU_DESTROY_SECONDS": "0.3"},
}


def require(ranks=1, simulated=False, separate=False):
    """On a single GPU the ranks share it, unless the test needs `separate` ones."""
    if simulated and not IS_SIMULATED:
        pytest.skip("needs the simulated GPUs")
    if GPUS < ranks and (separate or GPUS > 1):
        pytest.skip(f"needs {ranks} GPUs")


def script(run, source):
    return run.write(source, prelude=PRELUDE.replace("adjourn; ", "adjourn, gpus, threading; "))


def launch(run, source, *flags, ranks=2, **options):
    require(ranks)
    return run.launch(*flags, script(run, source), ranks=ranks, **options)


def logged(run, pattern):
    """The matches in the rig's log of contexts and communicators."""
    return re.findall(pattern, (run.folder / "simgpu.log").read_text())
