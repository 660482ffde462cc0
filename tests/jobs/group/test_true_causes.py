"""Faults that look alike, each with the hint that fits it and no other."""

import textwrap

import pytest

MODEL = """
    from torch import nn
    dist.init_process_group('gloo')
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 4)
    def step(forward=model):
        optimizer.zero_grad(); forward(x).sum().backward(); optimizer.step()
"""


def with_model(source):
    return textwrap.dedent(MODEL) + textwrap.dedent(source).lstrip("\n")


@pytest.mark.parametrize(
    ("ranks", "call", "blamed"),
    [
        (3, "dist.all_reduce(torch.ones(800 if rank == 1 else 400))", [1]),
        (3, "dist.all_reduce(torch.ones(400 if rank == 0 else 800))", [0]),
        (2, "dist.broadcast(torch.ones(400 if rank else 800), 0)", [0, 1]),
    ],
    ids=["larger", "smaller", "tie"],
)
def test_sizes_over_which_gloo_aborts(launcher, ranks, call, blamed):
    source = f"with adjourn.process_group('gloo'):\n    {call}\n    dist.barrier()"
    job = (
        launcher(source, ranks=ranks)
        .ends(1)
        .says("gloo aborted rank", "[800]", "[400]", "train.py:3")
    )
    job.never_says("find_unused_parameters")
    if launcher.__name__ == "adjourn":
        assert job.cause["ranks"] == blamed


@pytest.mark.slow
def test_gloos_abort_waits_for_a_message_that_another_thread_is_printing(run):
    source = """
        import threading
        from adjourn._control.store_client import StoreLog
        from adjourn._group.agreement import Agreement
        decide, report, is_reporting = StoreLog.decide, Agreement.report, threading.Event()
        def decide_after_the_reader(*arguments):
            outcome = decide(*arguments)
            is_reporting.wait()
            return outcome
        def report_slowly(*arguments):
            is_reporting.set()
            time.sleep(0.1)
            report(*arguments)
        StoreLog.decide, Agreement.report = decide_after_the_reader, report_slowly
        with adjourn.process_group("gloo"):
            dist.broadcast(torch.ones(400 if rank else 800), 0)
            dist.barrier()
    """
    run.torchrun(source).ends(1).says("adjourn: gloo aborted rank 1")


@pytest.mark.slow
def test_gloos_abort_waits_for_a_rank_that_has_issued_its_call_and_does_not_yet_wait(run):
    source = """
        from dataclasses import replace
        from adjourn._group.probes import StatusSource
        full, looks = StatusSource.full, []
        def still_moving_at_first(self, exact=False, thorough=False):
            snapshot = full(self, exact, thorough)
            if rank and exact and thorough:
                looks.append(snapshot)
                if len(looks) == 1:
                    return replace(snapshot, state="running", ops=(), is_blocked=False)
            return snapshot
        StatusSource.full = still_moving_at_first
        with adjourn.process_group("gloo"):
            dist.broadcast(torch.ones(400 if rank else 800), 0)
            dist.barrier()
    """
    run.adjourn(source).ends(1).says("gloo aborted rank 1", "[800]", "[400]")


@pytest.mark.slow
def test_ddps_forward_on_one_rank(run):
    source = """
        step(); step()
        if rank == 0:
            with torch.no_grad(): model.eval(); model(x); model(x); model.train()
        dist.barrier()
    """
    job = run.adjourn(with_model(source)).ends(1).says("model.module(")
    assert job.cause["ranks"] == [0]


@pytest.mark.slow
def test_uneven_inputs_are_not_put_down_to_ddps_forward_or_to_unused_parameters(run):
    job = run.adjourn(with_model("for _ in range(3 + rank): step()\ndist.barrier()")).ends(1)
    job.says("rank condition, or uneven inputs").never_says(
        "model.module(", "find_unused_parameters"
    )


SYNCHRONISED = {
    "plainly": "for _ in range(20): step(); time.sleep(0.05)",
    "by hand": """
        for _ in range(20):
            optimizer.zero_grad(); net(x).sum().backward()
            for each in net.parameters(): dist.all_reduce(each.grad)
            optimizer.step(); time.sleep(0.05)
    """,
    "accumulating": """
        with model.no_sync():
            for _ in range(20): model(x).sum().backward(); time.sleep(0.05)
        step()
    """,
    "moving average": """
        average = nn.parallel.DistributedDataParallel(nn.Linear(40, 40))
        for _ in range(20):
            step(); time.sleep(0.05)
            with torch.no_grad(): average.module.weight.mul_(0.9)
    """,
}


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("name", SYNCHRONISED)
def test_no_warning_where_the_replicas_stay_equal(run, name):
    run.adjourn(with_model(SYNCHRONISED[name])).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_the_warning_of_unreduced_gradients_comes_once_and_while_the_job_runs(run):
    source = "while not os.path.exists('enough'): step(net); time.sleep(0.01)"
    job = run.adjourn(with_model(source)).wait_for("no gradient has been reduced")
    (run.folder / "enough").touch()
    assert job.ends(0).says("from train.py:5").output.count("adjourn:") == 1


@pytest.mark.slow
def test_a_loaders_worker_shows_its_own_stack(run):
    source = """
        class Data(list):
            def __getitem__(self, index):
                return time.sleep(600) if rank else 0
        dist.init_process_group('gloo')
        for batch in torch.utils.data.DataLoader(Data([0]), num_workers=1): dist.barrier()
    """
    job = run.adjourn(source, "--hang-timeout=2").ends(1)
    job.says("rank 1: waiting for its DataLoader at train.py:6", "train.py:4 in __getitem__")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sys.exit(3)", "raise SystemExit(3)", "exit(3)"])
def test_an_exit_in_a_handler_keeps_its_status(run, ending):
    source = f"""
        dist.init_process_group('gloo')
        try:
            if rank: raise KeyError('lr')
        except KeyError: {ending}
        finally: rank and dist.destroy_process_group()
        dist.barrier()
    """
    job = run.adjourn(source).ends(3).says("rank 1 (host", "failed at train.py:4", "KeyError")
    assert job.cause["kind"] == "exception"


@pytest.mark.slow
def test_a_program_that_is_installed_is_the_users_code(run):
    source = """
        def main():
            dist.init_process_group('gloo')
            dist.barrier() if rank else dist.all_reduce(torch.ones(1))
        main()
    """
    run.write(source, "site-packages/trainer/__main__.py")
    job = run.launch("-m", "trainer", env={"PYTHONPATH": "site-packages"}).ends(1)
    job.says("rank 1: barrier at __main__.py:4\n")
