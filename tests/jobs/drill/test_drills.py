"""`adjourn drill` on real jobs: what it finds, what it passes, and what it leaves behind."""

import json
import os
import signal
import sys

import pytest
from harness import ADJOURN, SECONDS, TESTS, free_port, until
from tuning_jobs import extra

CASES = TESTS / "cases" / "drill"
FORKED = "--start-method=forkserver"
# By topic: what the drill must name first, and a piece of its fix.
MISTAKES = {
    "scheduler": ("the learning rate", "scheduler.load_state_dict()"),
    "scaler": ("the loss scaler", "scaler.load_state_dict()"),
    "epoch": ("the batch", "sampler.set_epoch()"),
    "generator": ("the random numbers", "random generators"),
    "ranks": ("the step at which the ranks go on", "on every rank"),
    "atomic": ("the restart fails", "os.replace()"),
    "optimizer": ("the optimizer's state", "optimizer.load_state_dict()"),
    "place": ("the batch", "skip the batches"),
    "own-generator": ("the gradients", "Generator of your own"),
    "buffers": ("the model's buffers", "model.state_dict()"),
    "average": ("the evaluation's result", "an average"),
    "best": ("a checkpoint file", "best loss"),
    "precision": ("the weights", "full precision"),
}


def start(run, *words, ranks=2, steps=18, before=(), **options):
    (temporary := run.folder / "tmp").mkdir(exist_ok=True)
    command = *ADJOURN, "drill", "--steps", steps, f"--nproc-per-node={ranks}", *words
    return run.start(*before, *command, env={"TMPDIR": str(temporary)}, **options)


def ends(run, job, status):
    """Also: neither the job nor the drill has left a file."""
    job.ends(status, 3 * SECONDS)
    left = [each for each in run.folder.rglob("*") if each.name != "tmp" and each.suffix != ".py"]
    assert [each for each in left if not each.name.startswith("output-")] == []
    return job


def drill(run, status, *words, **options):
    job = ends(run, start(run, "--json", *words, **options), status)
    return json.loads(next(line for line in job.lines if line.startswith("{")))


def own(run, status, *words, **options):
    return drill(run, status, FORKED, CASES / "own_checkpoints.py", *words, **options)


def first_difference(result):
    return next(each["difference"] for each in result["faults"] if each["difference"])


@pytest.mark.slow
@pytest.mark.parametrize("topic", [t if t in ("epoch", "atomic") else extra(t) for t in MISTAKES])
def test_a_planted_mistake_is_named(run, topic):
    thing, fix = MISTAKES[topic]
    found = first_difference(own(run, 1, topic, "wrong"))
    assert found["things"][0] == thing and fix in found["fix"], found


@pytest.mark.slow
@pytest.mark.parametrize("topic", [t if t == "generator" else extra(t) for t in MISTAKES])
def test_its_mended_form_passes(run, topic):
    result = own(run, 0, topic)
    assert result["deterministic"] and [each["exact"] for each in result["faults"]] == [True] * 8
    assert all(0 <= each["steps_repeated"] <= 4 for each in result["faults"]), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks", "thing"),
    [
        ("generator noisy", 2, None),
        *(
            pytest.param(*each, marks=pytest.mark.extra)
            for each in [
                ("scaler noisy", 2, None),
                ("generator unseeded", 2, None),
                ("scheduler", 3, None),  # DDP's first sum after a restart has another order
                ("scheduler wrong", 3, "the learning rate"),
                ("scheduler wrong noisy", 2, "the learning rate"),
                ("generator wrong noisy", 2, "the random numbers"),
                ("own-generator wrong noisy", 2, "the gradients"),
                ("optimizer wrong unseeded", 2, "the optimizer's state"),
                ("precision wrong noisy", 2, "the weights"),
            ]
        ),
    ],
)
def test_a_job_that_drifts_by_itself_is_still_tested(run, words, ranks, thing):
    result = own(run, int(bool(thing)), *words.split(), ranks=ranks)
    assert result["deterministic"] == (ranks == 3)
    if thing:
        assert first_difference(result)["things"][0] == thing, result
    else:
        assert len(result["faults"]) == 8 and "saved files" in result["not_tested"][0], result


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ddp", extra("fsdp2")])
def test_keep_on_the_default_path(run, form):
    steps = 6 if form == "ddp" else 18  # each restart needs new standbys
    job = ends(run, start(run, CASES / "kept_loop.py", form, steps=steps), 0)
    job.says("with keep(). The job is deterministic.", "keep() takes ", "recoveries were exact.")
    job.says("drill: fault 2 of", "The network is not fenced", "Not tested:")
    job.says("  Lost  Result\n")
    assert form != "ddp" or job.output.count(" 0 steps ") == 2, job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["kept_loop.py", "ddp", "forgetful"], 1),
        pytest.param(["--keep", "trainers.py", "transformers"], 0, marks=pytest.mark.extra),
        pytest.param(["--keep", "trainers.py", "lightning"], 0, marks=pytest.mark.extra),
        pytest.param(["trainers.py", "lightning"], 0, marks=pytest.mark.extra),
    ],
    ids=str,
)
def test_other_kinds_of_recovery(run, words, status):
    if "trainers.py" in words:
        pytest.importorskip(words[-1])
    result = drill(run, status, FORKED, *(CASES / w if w.endswith(".py") else w for w in words))
    assert len(result["faults"]) == 8
    assert not status or first_difference(result)["things"] == ["the gradients"]


PLAIN = """
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    assert os.environ["WANDB_MODE"] == "disabled"
    for step in range(10**6):
        net(torch.ones(1)).sum().backward()
        {update}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ("optimizer.step()", "has no recovery to test in its first 6 steps"),
        pytest.param("1 / 0", "even without a fault", marks=pytest.mark.extra),
        pytest.param("pass", "no step that the drill can see", marks=pytest.mark.extra),
        pytest.param("optimizer.step(); break", "ends after 1 step", marks=pytest.mark.extra),
    ],
)
def test_a_drill_that_cannot_be_made_says_why(run, update, reason):
    """Nor does it meet the real job's nodes, or raise its alerts."""
    real = "--nnodes=4", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1"
    os.mkfifo(alerts := run.folder / "alerts.py")  # a write to it would hang
    flags = FORKED, *real, f"--on-failure=cat > {alerts}", "--report=report.json"
    result = drill(run, 2, *flags, run.write(PLAIN.format(update=update)), ranks=1, steps=6)
    assert result["exact"] is None and reason in result["error"], result


def test_uploads_are_switched_off(run):
    """Nothing listens at that address."""
    pytest.importorskip("huggingface_hub")
    run.write("init = lambda **options: options", "wandb.py", prelude="")
    source = """
        from adjourn._probe import uploads
        uploads.switch_off()
        import huggingface_hub as hub, wandb
        assert wandb.init(mode="online") == {"mode": "disabled"}
        assert hub.upload_folder(repo_id="a/b", folder_path=".", run_as_future=True).done()
        assert hub.HfApi().create_commit("a/b", [], commit_message="") is None
    """
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    run.start(sys.executable, run.write(source, prelude=""), env=env).ends(0)


WAITING = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("the handler has run", flush=True))
open("written", "w").close()
print("READY", flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_drill_that_is_stopped_leaves_nothing(run, number):
    script = run.write(WAITING, prelude="")
    run.write("raise ImportError", "argparse.py", prelude="")  # the launcher must not take this
    job = start(run, "--verbose", script, ranks=1).wait_for("READY").send(number)
    if number == signal.SIGKILL:  # then the next drill removes its folder
        job.ends(-number)
        assert list((run.folder / "tmp").iterdir())
        job = start(run, "--verbose", script, ranks=1).wait_for("READY").send(signal.SIGINT)
    ends(run, job, 130).says("READY")
    assert "the handler has run" not in job.output


WITHOUT = """
import ctypes, os, struct, sys
# A seccomp filter that fails these calls, as a container's does.
numbers, libc = list(map(int, sys.argv[1].split(","))), ctypes.CDLL(None)
code = struct.pack("HBBI", 0x20, 0, 0, 0)
for number in numbers:
    code += struct.pack("HBBI", 0x15, 0, 1, number) + struct.pack("HBBI", 6, 0, 0, 0x50001)
code = ctypes.create_string_buffer(code + struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
program = struct.pack("HP", 2 * len(numbers) + 2, ctypes.addressof(code))
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""
UNSHARE, LANDLOCK = {"x86_64": 272, "aarch64": 97}.get(os.uname().machine), 444


def without(*calls):
    return sys.executable, "-c", WITHOUT, ",".join(map(str, calls))


def test_without_any_fence_the_job_is_not_run(run):
    job = start(run, run.write(WAITING, prelude=""), before=without(UNSHARE, LANDLOCK))
    ends(run, job, 2).says("cannot keep the job from changing your files", "user namespaces")


@pytest.mark.slow
@pytest.mark.parametrize("is_absolute", [True, extra(False)])
def test_in_a_container_without_namespaces(run, is_absolute):
    words = FORKED, CASES / "own_checkpoints.py", "scheduler"
    if is_absolute:
        words = [run.write(f"open({str(run.folder / 'last.pt')!r}, 'w')", prelude="")]
    job = start(run, *words, before=without(UNSHARE))
    until(lambda: job.process.poll() is not None, "the drill's end", 3 * SECONDS)
    if "cannot keep the job" in job.output:
        pytest.skip(job.output)
    ends(run, job, 2 * is_absolute).says("by relative paths" if is_absolute else "All 8 recoveries")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "needs a program"),
        (["--steps", "2", "x.py"], "expected 5 to 10000"),
        (["--steps=many", "x.py"], "--steps"),
        (["--stepz", "x.py"], "--stepz"),
        (["x.py"], "'x.py' is not a file"),
    ],
)
def test_bad_input(run, words, complaint):
    assert len(run.command("drill", *words).ends(2).says(complaint).lines) == 1
