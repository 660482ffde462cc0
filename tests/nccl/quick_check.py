"""`make test-gpu`: the most telling of these tests, and then the timings, within eight minutes.

Each runs in a process of its own and has a limit of its own, so none can hold up the rest. Tests
run side by side, and timings alone. Arguments choose those whose name holds one of them.
"""

import concurrent.futures
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "chaos"))
from runner import run_command

ROOT = Path(__file__).resolve().parents[2]
SECONDS = float(os.environ.get("CHECK_SECONDS", 460))
TESTS_SHARE = 0.62  # of those; the timings get the rest
TEST_SECONDS, DRILL_SECONDS, TIMING_SECONDS = 75, 240, 75
CORES_A_TEST, LINES_SHOWN = 3, 40

# None of these needs a second GPU, or expects a mismatch of collectives to hang.
TESTS = [
    "test_starting.py::test_one_gpu_is_bound_destroyed_aborted_and_opened_again",
    "test_nccl_cases.py::test_case[raise_while_peers_wait.synchronize]",
    "test_nccl_cases.py::test_case[killed_and_restarted.default]",
    "test_gpu_drills.py::test_a_drill[ddp]",
    "test_gpu_drills.py::test_a_drill[fsdp2]",
    "test_gpu_drills.py::test_a_drill[transformers]",
    "test_gpu_drills.py::test_a_drill[lightning]",
    "test_nccl_cases.py::test_case[forgotten_destroy.default]",
    "test_kept_state.py::test_an_update_behind_a_stuck_all_reduce_never_runs[kill, harsher]",
    "test_nccl_cases.py::test_case[save_after_abort.plain]",
    "test_nccl_cases.py::test_case[ctrl_c.default]",
    "test_nccl_cases.py::test_case[destroy_in_finally.plain]",
    "test_nccl_cases.py::test_case[sticky_error.unnoticed]",
    "test_starting.py::test_a_standby_holds_no_context_and_uses_the_gpu_at_its_turn",
    "test_kept_state.py::test_an_update_behind_a_stuck_all_reduce_never_runs[retry, milder]",
    "test_nccl_cases.py::test_case[stall.hang-timeout]",
    "test_nccl_cases.py::test_case[leaves_early.return]",
    "test_nccl_cases.py::test_case[raise_during_setup.eager]",
    "test_nccl_cases.py::test_case[raise_with_two_groups.behind]",
    "test_nccl_cases.py::test_case[retry_keeps_spoiled_state.default]",
    "test_nccl_cases.py::test_case[stall.group-timeout]",
    "test_kept_state.py::test_replays_of_a_graph_are_kept_by_snapshots",
    "test_kept_state.py::test_an_offloaded_model_keeps_the_gpus_generator",
    "test_endings.py::test_a_live_graph_does_not_keep_a_finished_job_from_ending",
    "test_nccl_cases.py::test_case[clean_end.cpu:gloo,cuda:nccl]",
]
TIMINGS = "kept", "steps", "restart", "torchrun", "lifecycle", "steps-alone"


def check(name, command, limit, due, shows_output=False):
    """Prints the result at once. Gives whether it is no failure."""
    began = time.monotonic()
    if (seconds := min(limit, due - began)) < min(limit, 10):
        print(f"NOT RUN           {name}", flush=True)
        return True
    # A test gives up a little sooner by itself, and then shows its job's output.
    env = {"TEST_SECONDS": str(max(int(seconds) - 15, 1)), "PYTHONUNBUFFERED": "1"}
    status, output = run_command(command, seconds, env=env, cwd=ROOT)
    verdict = {0: "PASSED", None: "TIMED OUT"}.get(status, "FAILED")
    verdict = "SKIPPED" if status == 0 and "SKIPPED" in output else verdict
    lines = output.splitlines()[-LINES_SHOWN:] if shows_output or verdict != "PASSED" else []
    headline = f"{verdict:9} {time.monotonic() - began:5.0f} s {name}"
    print("\n    ".join([headline, *lines]), flush=True)
    return status == 0


def check_test(name, due, folder):
    options = "-q", "-s", "-rs", "--tb=short", "-p", "no:cacheprovider", "-o", "addopts="
    own = f"--basetemp={folder}/{TESTS.index(name)}"
    command = sys.executable, "-m", "pytest", *options, own, f"tests/nccl/{name}"
    is_drill = name.startswith("test_gpu_drills")
    return check(name, command, DRILL_SECONDS if is_drill else TEST_SECONDS, due, is_drill)


def main(words):
    def chosen(names):
        return [name for name in names if not words or any(word in name for word in words)]

    began, lanes = time.monotonic(), max(len(os.sched_getaffinity(0)) // CORES_A_TEST, 1)
    has_gpu = "import torch; assert torch.cuda.device_count(); print(torch.cuda.get_device_name())"
    if run_command([sys.executable, "-c", has_gpu], TEST_SECONDS, cwd=ROOT)[0] != 0:
        sys.exit("This needs a GPU and a CUDA build of torch. `make test-nccl` simulates GPUs.")
    due = began + SECONDS * TESTS_SHARE
    with tempfile.TemporaryDirectory() as folder:
        with concurrent.futures.ThreadPoolExecutor(lanes) as pool:
            results = list(pool.map(lambda name: check_test(name, due, folder), chosen(TESTS)))
    for name in chosen(f"timing {each}" for each in TIMINGS):
        command = sys.executable, "benchmarks/gpu.py", name.split()[1]
        results.append(check(name, command, TIMING_SECONDS, began + SECONDS, shows_output=True))
    print(f"{results.count(False)} failed, in {time.monotonic() - began:.0f} s.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main(sys.argv[1:])
