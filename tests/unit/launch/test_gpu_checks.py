"""What the health checks make of NVML's answers. Nvidia-ml-py's calls are replaced by a stand-in."""

import random
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from harness import until

from adjourn._launch.nodes import health
from adjourn._os import nvml

pynvml = pytest.importorskip("pynvml")
UNKNOWN, LOST = pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_GPU_IS_LOST
DENIED, UNSUPPORTED = pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED


@dataclass
class Device:
    uuid: str
    model: str = "H100"
    errors: int = 0
    recovery: int | None = 0  # None for a driver that is too old to say
    rows: tuple = (0, 0, 0, 0)
    users: list = field(default_factory=list)
    refuses: dict = field(default_factory=dict)  # an error code for each call that fails


class Driver:
    def __init__(self, monkeypatch):
        self.devices = [Device(f"GPU-{n}abc") for n in range(4)]
        self.refuses, self.patch = {}, monkeypatch
        self.answer("Init", lambda: None)
        self.answer("Shutdown", lambda: None)
        self.answer("DeviceGetCount", lambda: len(self.devices))
        self.answer("DeviceGetHandleByIndex", lambda device: device)
        self.answer("DeviceGetUUID", lambda device: device.uuid)
        self.answer("DeviceGetName", lambda device: device.model)
        self.answer("DeviceGetTotalEccErrors", lambda device, *_: device.errors)
        self.answer("DeviceGetComputeRunningProcesses", lambda device: device.users)
        self.answer("DeviceGetRemappedRows", lambda device: device.rows)
        self.answer("DeviceGetFieldValues", self.fields)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        monkeypatch.setattr(health, "_CONFIRM_SECONDS", 0)
        monkeypatch.setattr(health, "_RELEASE_SECONDS", 0)
        nodes = SimpleNamespace(min_nodes=1, max_nodes=1)
        self.health = health.Health(SimpleNamespace(health_check=None, rendezvous=nodes))

    def answer(self, name, function):
        def call(*arguments):
            given = [self.devices[a] if "ByIndex" in name else a for a in arguments]
            if code := (given[0] if given else self).refuses.get(name):
                raise pynvml.NVMLError(code)
            return function(*given)

        self.patch.setattr(pynvml, f"nvml{name}", call)

    @staticmethod
    def fields(device, ids):
        answer = pynvml.c_nvmlFieldValue_t(fieldId=ids[0])
        answer.nvmlReturn = UNSUPPORTED if device.recovery is None else 0
        answer.value.uiVal = 1 if device.recovery is None else device.recovery
        return [answer]

    def check(self, pids=()):
        self.health.begin(pids)
        until(self.health.is_done, "the checks")
        return self.health.problem


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


def unreachable(code):
    return {"refuses": {"DeviceGetHandleByIndex": code}}


@pytest.mark.parametrize(
    ("change", "if_old", "if_new"),
    [
        (unreachable(UNKNOWN), "has gone", "has gone"),
        (unreachable(LOST), "has gone", "has gone"),
        (unreachable(DENIED), "", ""),
        ({"refuses": {"DeviceGetUUID": UNKNOWN}}, "", "has gone"),
        ({"refuses": {"DeviceGetTotalEccErrors": LOST}}, "has gone", "has gone"),
        ({"refuses": {"DeviceGetName": pynvml.NVML_ERROR_RESET_REQUIRED}}, "reset", "reset"),
        ({"errors": 1, "rows": (0, 1, 1, 0)}, "", ""),
        ({"errors": 1, "recovery": None}, "", "1 uncorrected memory error"),
        ({"errors": 1, "recovery": 4}, "", "1 uncorrected memory error"),
        ({"recovery": 4}, "", "drained and reset"),
        ({"recovery": 1}, "needs a reset", "needs a reset"),
        ({"recovery": 2}, "needs a reboot", "needs a reboot"),
        ({"recovery": 99}, "", ""),
        ({"rows": (0, 8, 0, 1)}, "failed to remap", "failed to remap"),
    ],
)
@pytest.mark.parametrize("is_old", [True, False])
def test_a_state_from_before_the_job_or_from_its_time(driver, change, if_old, if_new, is_old):
    assert is_old or driver.check() == ""
    vars(driver.devices[2]).update(change)
    expected = if_old if is_old else if_new
    for problem in driver.check(), driver.check():
        assert problem.startswith("GPU 2 ") and expected in problem if expected else not problem


@pytest.mark.parametrize(
    ("setting", "is_ours"),
    [
        ("1", True),
        ("0, 1", True),
        ("GPU-1a", True),
        ("GPU-0,GPU-2", False),
        ("0,2,9", False),
        ("", False),
        ("-1", False),
        ("0,-1,1", False),
        ("MIG-1abc", False),
    ],
)
def test_a_gpu_that_is_off_the_bus_at_the_start_counts_if_it_is_named(driver, setting, is_ours):
    driver.patch.setenv("CUDA_VISIBLE_DEVICES", setting)
    vars(driver.devices[1]).update(unreachable(UNKNOWN))
    assert driver.check() == ("GPU 1 has gone" if is_ours else "")
    driver.devices[1].refuses = {}
    assert driver.check() == ""


def test_numbers_are_cudas(driver):
    def named(**environment):
        gpus = health.visible(nvml.gpus(), {"CUDA_VISIBLE_DEVICES": "0", **environment})
        return [gpu.index for gpu in gpus]

    vars(driver.devices[0]).update(unreachable(DENIED))
    assert named() == [1]
    driver.devices[1].model = "T400"
    assert named() == [] and named(CUDA_DEVICE_ORDER="PCI_BUS_ID") == [1]


def test_a_gpu_is_followed_by_its_uuid_and_only_our_memory_counts(driver):
    driver.patch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert driver.check() == ""
    del driver.devices[0]
    driver.devices[1].users = [SimpleNamespace(pid=7, usedGpuMemory=3 << 20)]
    assert driver.check([8]) == ""
    assert driver.check([7]) == "GPU 2 has not released 3 MiB of the last attempt"
    del driver.devices[1]
    assert driver.check() == "GPU 2 has gone"


@pytest.mark.parametrize("call", ["Init", "DeviceGetCount"])
@pytest.mark.parametrize("is_old", [True, False])
def test_a_driver_that_fails_counts_only_if_it_has_worked(driver, call, is_old):
    assert is_old or driver.check() == ""
    driver.refuses = {call: UNKNOWN}
    assert driver.check() == ("" if is_old else "GPU 0 has gone")
    driver.refuses = {call: pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}
    assert driver.check() == ""


def test_one_bad_answer_is_not_believed(driver):
    assert driver.check() == ""
    driver.patch.setattr(health, "_CONFIRM_SECONDS", 60)
    counts = [4, 0]
    driver.answer("DeviceGetCount", counts.pop)
    assert driver.check() == "" and not counts


def test_a_driver_that_hangs_costs_a_warning_and_one_thread(driver, capfd):
    calls, gate = [], threading.Event()
    driver.answer("Init", lambda: calls.append(1) or gate.wait(60))
    with driver.patch.context() as hurry:
        hurry.setattr(nvml, "_ANSWER_SECONDS", 0.01)
        assert driver.check() == driver.check() == "" and nvml.memory_by_pid() == {}
    until(lambda: calls, "the call")
    assert calls == [1] and "the GPUs are not checked" in capfd.readouterr().err
    gate.set()
    driver.devices[0].recovery = 1
    assert driver.check() == "GPU 0 needs a reset"


@pytest.mark.parametrize("seed", range(20))
def test_a_sound_machine_passes_whatever_it_cannot_tell(driver, seed, capfd):
    rng = random.Random(seed)
    optional = "Name", "TotalEccErrors", "ComputeRunningProcesses", "RemappedRows", "FieldValues"
    codes = 0, DENIED, UNSUPPORTED, UNKNOWN, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    driver.patch.delattr(
        pynvml, rng.choice(["nvmlDeviceGetRemappedRows", "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION"])
    )
    driver.devices[rng.randrange(4)] = denied = Device("", **unreachable(DENIED))
    for device in driver.devices:
        device.errors, device.recovery = rng.randrange(3), rng.choice([None, 0, 4])
    for _ in range(4):
        driver.refuses = {"Shutdown": rng.choice(codes)}
        for device in (each for each in driver.devices if each is not denied):
            device.refuses = {f"DeviceGet{name}": rng.choice(codes) for name in optional}
        assert driver.check() == "" and len(nvml.gpus()) == 4
    assert capfd.readouterr().err == ""
