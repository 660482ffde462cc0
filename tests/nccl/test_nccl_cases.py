"""The scripts in cases/nccl, each as its docstring says."""

import signal
import sys

import pytest
from harness import free_port
from machine import ASSUMPTIONS, CASES, IS_LEGACY, IS_SIMULATED, logged, require

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EXPECTED = tomllib.loads((CASES / "expected.toml").read_text())
VARIANTS = [
    pytest.param(
        case,
        settings,
        id=f"{name}.{variant}{settings and '-'}{settings}",
        marks=[pytest.mark.extra] if settings == "milder" else [],
    )
    for name, table in EXPECTED.items()
    for variant, own in table.get("variants", {"default": {}}).items()
    for case in [{"name": name, "args": [variant], **table, **own}]
    for settings in ["", *case.get("also", [])]
]


def start(run, case, env):
    script, ranks = CASES / f"{case['name']}.py", case.get("ranks", 2)
    command = [*case.get("flags", []), script, *case["args"]]
    if case.get("launcher") == "python":
        return run.start(sys.executable, *command, env=env)
    if case.get("launcher") == "torchrun":
        flags = ["--nproc-per-node", ranks, "--master-addr=127.0.0.1", "--master-port", free_port()]
        return run.start(sys.executable, "-m", "torch.distributed.run", *flags, *command, env=env)
    run.start_method = case.get("start_method", run.start_method)
    return run.launch(*command, ranks=ranks, env=env)


def place(case, source):
    lines = (CASES / f"{case['name']}.py").read_text().splitlines()
    return f"{case['name']}.py:{max(n for n, line in enumerate(lines, 1) if source in line)}"


@pytest.mark.parametrize(("case", "settings"), VARIANTS)
def test_case(run, case, settings):
    case = case | case.get("legacy" if IS_LEGACY else "nccl2", {})
    env = case.get("env", {}) | ASSUMPTIONS.get(settings, {})
    is_rigs = case.get("simulated") or any(name.startswith("SIMGPU") for name in env)
    ranks = case.get("ranks", 2)
    require(ranks if ranks != "gpu" else 2, is_rigs, case.get("separate"))
    job = start(run, case, env)
    if "send" in case:
        job.wait_for("READY").send(signal.Signals[case["send"]])
    job.ends(case["exit"])
    job.says(*case.get("says", []), *(place(case, line) for line in case.get("at", [])))
    job.never_says(*case.get("never", []))
    if not case.get("deadline"):
        job.never_says("in time", "had to be killed")
    if "blames" in case:
        assert (job.cause["ranks"], job.cause["kind"]) == (case["blames"], case["kind"]), job.output
    elif case["exit"] == 0 and "launcher" not in case:
        job.never_says("adjourn: ")
    for pattern, count in case.get("logged", {}).items() if IS_SIMULATED else ():
        assert len(logged(run, pattern)) == count, logged(run, ".+")
