"""`make test-nccl` runs these tests on simulated GPUs, and `make test-gpu` on real ones."""

import os

import pytest
from machine import CASES, GPUS, IS_SIMULATED


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    assert GPUS, "NCCL has no GPU here. Use `make test-nccl`, which simulates some."
    paths = filter(None, [str(CASES), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace"))
    if GPUS == 1:  # as a scheduler does that gives each rank one GPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if IS_SIMULATED:
        (tmp_path / "simgpu").mkdir()
        monkeypatch.setenv("SIMGPU_DIR", str(tmp_path / "simgpu"))
        monkeypatch.setenv("SIMGPU_LOG", str(tmp_path / "simgpu.log"))


@pytest.fixture
def run(run):
    """A run in which the rig has complained proves nothing."""
    yield run
    complaints = [line for job in run.jobs for line in job.lines if "simgpu: " in line]
    assert [line for line in complaints if "device-side assert" not in line] == []
    for job in run.jobs:
        job.never_says("internal error in")
