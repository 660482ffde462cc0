"""What `keep()` brings back, after each kind of failure and under each launcher."""

import sys

import pytest
from harness import BIN, free_port
from kept_jobs import ends_equal, launch, lines_of_keep, toy_script


@pytest.mark.parametrize("unused", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_a_kill_at_each_moment_of_a_step_loses_nothing(run, unused):
    job = launch(
        run,
        f"""
        dist.init_process_group("gloo")
        objects = build(find_unused_parameters={unused})
        state = adjourn.keep(**objects)
        faults = [("committed", 0), ("start", 2), ("reduced", 3), ("updated", 5), ("committed", 7), ("reduced", 8), None]
        def at(moment, step):
            if (moment, step) == faults[attempt] and rank == attempt % 3:
                kill()
            if (attempt, moment, step) == (4, "reduced", 7) and rank != 1:
                wait_for_cause()  # a whole update behind the rank that has died
        def wait_for_cause():
            from adjourn._group import process
            while not process.guards[0].state.cause:
                time.sleep(0.01)
        train(objects, state, 10, at)
        check(objects, 10, find_unused_parameters={unused})
        dist.destroy_process_group()
        """,
        ranks=3,
        restarts=6,
    )
    lines = lines_of_keep(ends_equal(job, 3))
    assert len(lines) == 6 and all(line.endswith("from memory; no step is lost") for line in lines)
    assert [lines[n].split()[3] for n in (0, 1, 4)] == ["1", "2", "8"]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("updates_anyway", [False, True])
def test_a_failure_ends_a_survivors_backward_at_its_next_gradient(run, updates_anyway):
    job = launch(
        run,
        f"""
        import ctypes
        until_signal = ctypes.CDLL(None).pause  # like an operator, it runs no Python
        until_signal.argtypes, until_signal.restype = [ctypes.py_object], None
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects)
        if attempt == 0:
            train(objects, state, 3)
            objects["optimizer"].zero_grad()
            loss = objects["model"](torch.randn(8, 4)).sum()
            while rank == 1:
                kill() if os.path.exists("in backward") else time.sleep(0.01)
            loss.register_hook(lambda _: open("in backward", "w").close())
            loss.register_hook(until_signal)
            try:
                loss.backward()
            except RuntimeError:
                say(sum(each.grad is not None for each in objects["model"].parameters()), "gradients")
                if {updates_anyway}:
                    objects["optimizer"].step()
                    state.commit()
                raise
        train(objects, state, 5)
        check(objects, 5)
        dist.destroy_process_group()
        """,
    )
    assert "0 gradients" in ends_equal(job).lines
    job.says("resuming at step 3 from memory; no step is lost")


@pytest.mark.slow
def test_the_buckets_of_each_kind_of_ddp_are_laid_out_as_before(run):
    source = """
        def work(options, group, stop=None):
            torch.manual_seed(0)
            sparse = options.get("sparse", False)
            net = nn.Sequential(nn.Embedding(9, 50, sparse=sparse), nn.Linear(50, 50), nn.Linear(50, 7))
            model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-3, **{} if sparse else options)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.manual_seed(rank)
            state = stop and adjourn.keep(model=model, optimizer=optimizer)
            for step in range(state.step if state else 0, 5):
                if state and step == stop and not group.attempt:
                    dist.barrier()
                    raise ValueError
                optimizer.zero_grad()
                model(torch.randint(9, (4,))).square().mean().backward()
                optimizer.step()
                state and state.commit()
            return list(model.parameters())
        for options in {"gradient_as_bucket_view": True}, {"sparse": True}, {"static_graph": True}:
            for each in adjourn.attempts(2, backend="gloo"):
                with each as group:
                    is_equal = all(map(torch.equal, work(options, group, stop=2), work(options, group)))
                    assert is_equal or "static_graph" in options
    """
    lines = lines_of_keep(launch(run, source, ranks=3, restarts=0).ends(0))
    inexact = ["", "", "; not exact: DDP adds the first gradients in another order"]
    assert [line.partition("; no step is lost")[1:] for line in lines] == [
        ("; no step is lost", each) for each in inexact
    ]


@pytest.mark.slow
def test_a_scaler_a_generator_an_average_and_any_state_dict(run):
    source = """
        import dataclasses, numpy
        @dataclasses.dataclass
        class Position:
            index: int
        class Stream:
            position = Position(100 * rank)
            def state_dict(self): return {"position": self.position}
            def load_state_dict(self, state): self.position = state["position"]
        def work(is_kept):
            objects = build()
            model, optimizer = objects["model"], objects["optimizer"]
            numpy.random.seed(rank)
            scaler, noise, stream = torch.amp.GradScaler("cpu", growth_interval=2), torch.Generator().manual_seed(rank), Stream()
            average = torch.optim.swa_utils.AveragedModel(model.module)
            state = is_kept and adjourn.keep(net=model.module, optimizer=optimizer, scaler=scaler, noise=noise, stream=stream, average=average, nothing=None)
            for step in range(state.step if state else 0, 8):
                stream.position = Position(stream.position.index + 1)
                x = torch.randn(8, 4, generator=noise) + numpy.random.rand() + stream.position.index / 100
                optimizer.zero_grad()
                scaler.scale(model(x).square().mean() * (float("inf") if step == 3 else 1)).backward()
                if state and (attempt, step, rank) == (1, 5, 1):
                    kill()
                scaler.step(optimizer)
                scaler.update()
                average.update_parameters(model.module)
                if state:
                    state.commit()
                    if (attempt, step, rank) == (0, 3, 0):
                        kill()
            return [*model.parameters(), *average.parameters(), torch.tensor(scaler.get_scale())]
        dist.init_process_group("gloo")
        say("equal" if all(map(torch.equal, work(True), work(False))) else "DIFFERENT")
        dist.destroy_process_group()
    """
    job = launch(run, source, restarts=2).ends(0)
    assert job.lines.count("equal") == 2
    # The average copies each rank's own BatchNorm statistics, which rank 1 never got to do.
    job.says(
        "step 4 from memory; no step is lost; step 3 runs again",
        "step 6 from memory; no step is lost; not exact: average changed between backward and commit()",
    )


@pytest.mark.slow
def test_snapshots_outlive_all_ranks_and_a_newer_checkpoint_wins(run):
    source = """
        dist.init_process_group("gloo")
        objects = build()
        first = 9 if attempt == 2 else 0
        train(objects, None, first)
        state = adjourn.keep(**objects, every=3, step=first)
        say("from", state.step)
        def at(moment, step):
            if (moment, step) == ("updated", 7):
                dist.barrier()
                kill()
        train(objects, state, 11, at)
        check(objects, 11)
        dist.destroy_process_group()
    """
    job = ends_equal(launch(run, source, restarts=2))
    assert [line for line in job.lines if line.startswith("from")][::2] == [
        "from 0",
        "from 5",  # which runs again to reach its commit
        "from 9",
    ]
    job.says("resuming at step 6 from memory; 1 committed step is repeated")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["adjourn", pytest.param("torchrun", marks=pytest.mark.extra)])
def test_in_attempts_a_half_updated_rank_takes_a_peers_state(run, how):
    name = toy_script(
        run,
        """
        for each in adjourn.attempts(2, backend="gloo"):
            with each as group:
                objects = build()
                state = adjourn.keep(**objects)
                def at(moment, step):
                    if (group.attempt, moment, step, rank) == (0, "updated", 4, 1):
                        raise ValueError("in the update")
                    if (moment, step) == ("committed", 4) and not group.attempt:
                        dist.barrier()
                say("from", state.step)
                train(objects, state, 8, at)
                check(objects, 8)
        """,
    )
    torchrun = (
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    job = run.launch(name) if how == "adjourn" else run.start(*torchrun, name)
    ends_equal(job).says("resuming at step 5 from memory").never_says("warning")


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "finally",
        pytest.param("afterwards", marks=pytest.mark.extra),
        pytest.param("behind a wrapper", marks=pytest.mark.extra),
    ],
)
def test_the_state_is_saved_however_the_script_ends_its_group(run, ending):
    name = toy_script(
        run,
        f"""
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects)
        try:
            train(objects, state, 4)
            if (attempt, rank) == (0, 1) and {ending != "afterwards"}:
                raise ValueError("inside")
            if attempt:
                check(objects, 4)
            dist.barrier()
        finally:
            dist.destroy_process_group()
        assert attempt or rank, "afterwards"
        """,
    )
    wrapper = ["--no-python", "sh", "-c", f"{sys.executable} {name}; exit $?"]
    job = run.launch("--max-restarts=1", "--cold", *(wrapper if "wrapper" in ending else [name]))
    ends_equal(job).says("resuming at step 4 from memory; no step is lost")


@pytest.mark.slow
def test_a_retry_never_gives_one_phase_the_state_of_another(run):
    source = """
        import contextlib
        for each in adjourn.attempts(2, backend="gloo"):
            with each as group:
                for steps in 2, 5:
                    objects = build()
                    state = adjourn.keep(**objects)
                    assert state.step == (steps - 1 if group.attempt else 0)
                    train(objects, state, steps)
                assert group.attempt or rank, "in the second phase"
                check(objects, 5)
        for trial in range(2):  # which is no retry, though the first fails
            with contextlib.suppress(ValueError, adjourn.PeerFailed), adjourn.process_group("gloo"):
                state = adjourn.keep(**(objects := build()), every=1)
                assert state.step == 0
                train(objects, state, 2)
                raise ValueError
    """
    ends_equal(launch(run, source)).says("this training had finished before the fault")


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        "tensor parallel",
        pytest.param("zero", marks=pytest.mark.extra),
        pytest.param("stages", marks=pytest.mark.extra),
    ],
)
def test_other_state_that_is_not_replicated(run, form):
    source = f"""
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        def make():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
            if {form == "tensor parallel"}:
                mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
                parallelize_module(model, mesh, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
            else:
                torch.manual_seed(rank)
            random.seed(0)
            optimizer = torch.optim.AdamW(model.parameters())
            if {form == "zero"}:
                model = nn.parallel.DistributedDataParallel(model)
                optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
            return dict(model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        toy.build = make
        dist.init_process_group("gloo")
        objects = make()
        state = adjourn.keep(**objects, every=2)
        def at(*now):
            dist.barrier()
            if now == ("start", 5) and rank and not attempt:
                kill()
        train(objects, state, 7, at)
        check(objects, 7)
        dist.destroy_process_group()
    """
    ends_equal(launch(run, source)).says("resuming at step 4 from memory")


@pytest.mark.slow
def test_a_healthy_job_is_unchanged_and_gets_its_memory_back(run):
    source = """
        import gc, weakref
        dist.init_process_group("gloo")
        handlers = list(map(signal.getsignal, signal.valid_signals()))
        for phase in range(2):
            objects = build()
            earlier, state = globals().get("state"), adjourn.keep(**objects, every=2)
            assert state.step == 0 and repr(state) == "<adjourn.State at step 0>"
            train(objects, state, 4)
        try:
            earlier.commit()
        except adjourn.AdjournError as error:
            say(error)
        check(objects, 4)
        parameter = weakref.ref(next(objects["model"].parameters()))
        del objects, state
        gc.collect()
        assert parameter() is None and handlers == list(map(signal.getsignal, signal.valid_signals()))
        dist.destroy_process_group()
    """
    job = ends_equal(launch(run, source, restarts=0)).says("a state that has ended")
    assert [line.split()[2] for line in job.lines if line.startswith("adjourn:")] == ["keeping"] * 2


@pytest.mark.slow
def test_a_long_save_outlasts_the_close_timeout(run):
    source = """
        from adjourn._keep.slots import Slot
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects)
        train(objects, state, 3)
        dist.barrier()
        if not attempt:
            write = Slot.write
            Slot.write = lambda *args: (time.sleep(0.7), write(*args))  # about a dozen times
            kill() if rank else dist.barrier()
        dist.destroy_process_group()
    """
    job = launch(run, source, "--close-timeout=1").ends(0)
    job.says("resuming at step 3 from memory").never_says("had to be killed", "in time")


@pytest.mark.slow
def test_a_loader_resumes_inside_an_epoch_and_at_its_end(run):
    source = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        def work(options, stop=None, fails=False):
            objects = build()
            loader = StatefulDataLoader(range(8), 2, shuffle=True, **options())
            state = stop and adjourn.keep(**objects, loader=loader)
            seen = []
            while (state.step if state else len(seen)) < 12:
                for batch in loader:
                    seen.append((batch.tolist(), torch.rand(1).item()))
                    if state:
                        objects["optimizer"].step()
                        state.commit()
                        assert not (fails and state.step == stop)
            return seen
        for options in dict, lambda: {"generator": torch.Generator().manual_seed(1)}, lambda: {"num_workers": 2}:
            for stop in 4, 5:
                for each in adjourn.attempts(2, backend="gloo"):
                    with each as group:
                        seen = work(options, stop, fails=not group.attempt)
                        say("equal" if seen == work(options) else "DIFFERENT")
    """
    ends_equal(launch(run, source, ranks=1, restarts=0), ranks=6)
