"""A peer's failure lets a rank finish the file that it is saving, and does not wait for a log."""

import pickle

import pytest
import torch

# Rank 1 fails once rank 0 has called `halfway`, which returns when rank 0 has heard of that.
OPENING = """
    import pickle, threading
    from adjourn._group import launcher_client, process
    def halfway(seconds=0.5):
        open("halfway", "w").close()
        while not (launcher_client.find().cause or guard.state.cause): time.sleep(0.01)
        time.sleep(seconds)
    class Slow:
        def __reduce__(self): halfway(); return int, (10,)
    dist.init_process_group("gloo"); dist.barrier(); (guard,) = process.guards
    while rank == 1:
        assert not os.path.exists("halfway"), "bad sample"
        time.sleep(0.01)
"""
SAVES = {
    "torch.save": "torch.save(Slow(), 'last')",
    "a wrapped file": """
    with open("last", "wb") as file:
        wrapper = type("Disk", (), {"write": lambda _, data: (halfway(0.1), file.write(data))[1], "flush": file.flush})
        torch.save(10, wrapper())
    """,
    "pickle": "pickle.dump(Slow(), open('last', 'wb'))",
    "a block": """
    with open("last", "w") as file:
        file.write("1"); file.flush()
        halfway()
        file.write("0")
    """,
    "closed by hand": """
    file = open("last", "w")
    for digit in "10":
        halfway()
        file.write(digit)
    file.close()
    """,
    "two files and a rename": """
    def save_checkpoint():
        torch.save(Slow(), "model")
        time.sleep(0.5)
        torch.save(10, "draft"); os.replace("draft", "last")
    save_checkpoint()
    """,
    "a daemon thread": "threading.Thread(target=torch.save, args=[Slow(), 'last'], daemon=True).start()",
}
LOGS = {
    "open": "log = open('log', 'w'); log.write('step 1'); log.flush(); halfway(600)",
    "around the training": """
    with open("log", "w") as log:
        for step in range(2):
            torch.ones(1, requires_grad=True).backward()
            log.write("a step"); log.flush()
            halfway(600)
    """,
    "a save that needs the peer": """
    with open("last", "wb") as file:
        torch.save(dist.barrier(open("halfway", "w").close()), file)
    """,
}


def source(body):
    return f"{OPENING}    {body.strip()}\n    time.sleep(600)"


@pytest.mark.ci_runs(2)
@pytest.mark.parametrize("name", SAVES)
def test_a_save_is_finished(run, name):
    job = run.adjourn(source(SAVES[name])).ends(1).never_says("in time", "had to be killed")
    data = (run.folder / "last").read_bytes()
    if data.startswith(b"PK"):
        assert torch.load(run.folder / "last", weights_only=False) == 10
    else:
        assert (pickle.loads(data) if name == "pickle" else int(data)) == 10
    assert job.cause["ranks"] == [1]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("name", LOGS)
def test_the_failure_is_raised_at_once_beside(run, name):
    """With this timeout, a rank that took it for a save would outlast the test."""
    run.adjourn(source(LOGS[name]), "--close-timeout=600").ends(1).says("bad sample")


@pytest.mark.slow
def test_the_restart_resumes_from_a_save_that_outlasts_the_usual_deadline(fresh):
    source = """
        class SlowDisk:
            def __init__(self, file): self.file, self.flush = file, file.flush
            def write(self, data):
                open("saving", "w").close(); time.sleep(0.7 if len(data) > 10_000 else 0)
                return self.file.write(data)
        dist.init_process_group("gloo")
        if os.path.exists("last.pt"):
            say("resumed at step", torch.load("last.pt")["step"]); sys.exit()
        dist.barrier()
        while rank == 1:
            assert not os.path.exists("saving"), "cannot read the next sample"
            time.sleep(0.01)
        with open("last.pt", "wb") as file:
            torch.save({"net": [torch.ones(64, 64) for _ in range(20)], "step": 10}, SlowDisk(file))
        dist.barrier()
    """
    fresh.adjourn(source, "--max-restarts=1").ends(0).says("resumed at step 10")


@pytest.mark.slow
def test_a_native_save_that_holds_the_gil_is_not_killed(run):
    body = """
    import ctypes
    code = "touch halfway; for n in $(seq 14); do sleep 1; echo $n >&%d; done"
    with open("last", "w") as file:
        os.set_inheritable(os.dup2(file.fileno(), 9), True)
        ctypes.PyDLL(None).system((code % 9).encode())
    """
    run.adjourn(source(body)).ends(1).never_says("had to be killed")
    assert (run.folder / "last").read_text().split()[-1] == "14"


@pytest.mark.slow
def test_a_close_timeout_bounds_a_save_and_the_file_is_named(run):
    body = """
    with open("last", "w", buffering=1) as file:
        for _ in range(6000):
            halfway(0.1); file.write("more\\n")
    """
    job = run.adjourn(source(body), "--close-timeout=2").ends(1)
    job.says("/last, which may be incomplete", "--close-timeout sets this time")
