"""The choice of a backend and a device, on a pretended accelerator."""

import pytest
import torch
import torch.distributed as dist

from adjourn._torch import backends, devices


@pytest.fixture
def xpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(dist, "is_backend_available", lambda name: True)
    monkeypatch.setitem(dist.Backend.backend_capability, "either", ["cpu", "xpu"])
    monkeypatch.setitem(dist.Backend.backend_capability, "hccl", ["npu"])


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("gloo", None),
        ("cpu:gloo,cuda:gloo", None),
        ("nccl", "cuda"),
        ("cpu:gloo,xpu:xccl", "xpu"),
        ("undefined", "xpu"),
        ("either", "xpu"),
        ("hccl", "npu"),
        ("unheard-of", None),
    ],
)
def test_the_kind_of_device_for_a_backend(xpu, backend, kind):
    assert devices.type_for(backend) == kind


def test_the_default_backend_is_the_accelerators(xpu):
    assert (devices.default_backend(None), devices.default_backend("cpu")) == ("xccl", "gloo")


def test_another_accelerators_backend_is_drained_but_not_diagnosed(xpu):
    native = type("ProcessGroupXCCL", (), {})()
    (backend,) = [each for each in backends.KNOWN if each.includes(native)]
    assert backend.runs_on_device and backend.recorder(native) is None


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_a_rank_with_one_visible_device_takes_it(xpu, monkeypatch, variable):
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "set_device", lambda device: None)
    monkeypatch.setenv(variable, "3")
    assert devices.bind("xccl", None, local_rank=3) == torch.device("xpu:0")


def test_only_a_launchers_ranks_are_known_to_share_their_devices(xpu, monkeypatch):
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "set_device", lambda device: None)
    assert devices.bind("xccl", None, local_rank=9) == torch.device("xpu:1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "10")
    with pytest.raises(RuntimeError, match="local rank 9 needs"):
        devices.bind("xccl", None, local_rank=9)
