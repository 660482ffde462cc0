"""Retry inside the process."""

import signal

import pytest


@pytest.mark.ci_runs(1)
@pytest.mark.slow
def test_every_kind_of_failure_is_retried_by_all(both):
    job = both(
        """
        kept = []
        for attempt in adjourn.attempts(9, on=(ValueError, RuntimeError), backend="gloo"):
            with attempt as group:
                number = group.attempt
                kept.append(group.last_cause and group.last_cause.kind)
                dist.barrier()  # or a rank that is still in init would skip the block
                dist.new_group([0, 1 + number % 2])
                if number == 0:  # blocked and busy peers
                    [dist.barrier, lambda: int("x"), lambda: time.sleep(600)][rank]()
                if number == 1:  # all together
                    raise ValueError("bad batch")
                if number == 2 and rank == 2:  # after the others have finished
                    time.sleep(0.3); raise ValueError("late")
                if number == 3:  # while others make a group
                    int("x") if rank == 0 else dist.new_group()
                if number == 4:  # a deadlock
                    dist.barrier() if rank else dist.all_reduce(torch.ones(1))
                if number == 5:  # behind a barrier in finally
                    try:
                        int("x") if rank == 1 else dist.all_reduce(torch.ones(1))
                    finally:
                        if rank == 1: dist.barrier()
        say(rank, number, *kept)
        """,
        ranks=3,
    ).ends(0)
    job.says(
        *(
            f"{rank} 6 None exception exception exception exception mismatch exception"
            for rank in range(3)
        )
    )
    job.says("retrying in the same processes (attempt 7 of 9)").never_says("still holds")
    if job._report:
        assert [bool(entry["cause"]) for entry in job.report["attempts"]] == [True] * 6 + [False]


def test_a_failed_init_is_retried(launcher):
    launcher(
        """
        calls = []
        def create(store, rank, size, timeout):
            calls.append(1)
            assert rank == 0 or len(calls) > 1, "no communicator"
            return dist.ProcessGroupGloo(store, rank, size, timeout) if len(calls) > 1 else dist.ProcessGroup(rank, size)
        dist.Backend.register_backend("flaky", create, devices=["cpu"])
        for attempt in adjourn.attempts(2, backend="flaky"):
            with attempt as group:
                dist.all_reduce(torch.ones(1)) if group.attempt else time.sleep(600)
        say("finished on", group.attempt)
        """
    ).ends(0).says("finished on 1")


def test_the_loop_ends_everywhere_with_the_right_exception(launcher):
    job = launcher(
        """
        def loop(name, count, body):
            turns = 0
            try:
                for attempt in adjourn.attempts(count, on=ValueError):
                    with attempt:
                        turns += 1
                        dist.barrier()
                        if body():
                            break
                say(name, rank, "success", turns)
            except BaseException as error:
                say(name, rank, type(error).__name__, turns)

        def throw(error):
            time.sleep(0.2)
            raise error

        loop("last", 2, lambda: rank and throw(ValueError()))
        loop("outside", 3, lambda: rank and throw(KeyError()))
        loop("mixed", 3, lambda: {}[0] if rank == 0 else int("x"))
        loop("interrupt", 3, lambda: rank and throw(KeyboardInterrupt()))
        loop("break", 3, lambda: rank == 0 or throw(ValueError()))
        loop("all break", 3, lambda: True)
        dist.init_process_group("gloo")
        loop("borrowed", 3, lambda: True)
        dist.barrier()  # or one rank may close the group while the other still connects
        dist.destroy_process_group()
        """
    ).ends(0)
    job.says(
        "last 0 PeerFailed 2",
        "last 1 ValueError 2",
        "outside 0 PeerFailed 1",
        "outside 1 KeyError 1",
    )
    job.says("interrupt 0 PeerFailed 1", "interrupt 1 KeyboardInterrupt 1")
    job.says(
        "break 0 PeerFailed 1",
        "break 1 ValueError 1",
        "all break 0 success 1",
        "borrowed 0 AdjournError 0",
    )
    assert len({line.split()[-1] for line in job.lines if line.startswith("mixed")}) == 1


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal"),
        ("import ctypes; ctypes.PyDLL(None).sleep(600)", "exception"),
    ],
)
def test_what_cannot_be_fixed_goes_to_the_launcher(run, fault, kind):
    job = run.adjourn(
        f"""
        for attempt in adjourn.attempts(3, close_timeout=1):
            with attempt as group:
                dist.barrier()
                if group.attempt == 0:
                    if rank == 1:
                        {fault}
                    time.sleep(0.5)
                    raise ValueError("bad batch")
        say("finished on", group.attempt, os.environ["TORCHELASTIC_RESTART_COUNT"])
        """,
        "--max-restarts=1",
    )
    assert job.ends(0).says("finished on 1 1").cause["kind"] == kind


@pytest.mark.slow
def test_a_hundred_faults_change_no_bit_and_leak_nothing(run):
    run.adjourn(
        """
        import copy, ctypes, gc, psutil, random
        def memory_in_use():
            # The resident size would not do. It includes what malloc has freed and may give back,
            # which comes and goes in steps of 4 MB for each thread's arena.
            class MallocInfo(ctypes.Structure):
                _fields_ = [(name, ctypes.c_size_t) for name in (
                    "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split())]
            gc.collect()
            info = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
            return info.uordblks + info.hblkhd, sys.getallocatedblocks()
        memory = []
        def train(faults):
            torch.manual_seed(0)
            net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 1))
            saved, usage, rng = (0, copy.deepcopy(net.state_dict())), [], random.Random(1)
            for attempt in adjourn.attempts(faults + 1):
                with attempt as group:
                    victim = rng.randrange(3)
                    net.load_state_dict(saved[1])
                    model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
                    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
                    for step in range(saved[0], 110):
                        optimizer.zero_grad()
                        model(torch.full((8,), (step + rank) / 100)).square().sum().backward()
                        optimizer.step()
                        state = (step + 1, copy.deepcopy(net.state_dict()))
                        with group.uninterrupted():
                            dist.barrier()
                            saved = state
                            dist.barrier()
                        if step == len(usage) < faults:
                            if rank == victim:
                                raise RuntimeError("injected")
                            model(torch.ones(8)).sum().backward()
                me = psutil.Process()
                usage.append((me.num_fds(), me.num_threads()))
                if len(usage) in (20, 100):
                    memory.append(memory_in_use())
            return net.state_dict(), usage
        calm, _ = train(0)
        stormy, usage = train(100)
        assert len(usage) == 101 and all(torch.equal(calm[name], stormy[name]) for name in calm)
        fds, threads = zip(*usage[:100])
        assert min(fds[-5:]) <= max(fds[:2]) and min(threads[-5:]) <= max(threads[:2]), usage
        malloc_bytes, python_blocks = (after - before for before, after in zip(*memory))
        # The flight recorder fills its ring meanwhile. A leaked guard is some 500 blocks a fault.
        assert malloc_bytes < 3 << 20 and python_blocks < 4000, memory
        """,
        ranks=3,
    ).ends(0).never_says("still holds")


@pytest.mark.slow
def test_fsdp2_on_a_mesh_resumes_from_a_distributed_checkpoint(run):
    run.adjourn(
        """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def train(group, folder, faults):
            if group.attempt == 2:
                dist.new_group([0, 3])  # so that the mesh's groups get other names
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
            torch.manual_seed(0)
            model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            if group.attempt:
                dcp.load(model.state_dict(), checkpoint_id=f"{folder}/{group.attempt - 1}")
            for step in range(group.attempt, 5):
                optimizer.zero_grad()
                model(torch.full((2, 8), rank + step / 10)).square().mean().backward()
                optimizer.step()
                dcp.save(model.state_dict(), checkpoint_id=f"{folder}/{step}")
                dist.barrier()
                if step == group.attempt < faults and rank == step:
                    raise RuntimeError("injected")
            return model.weight.full_tensor().detach()

        results = []
        for faults in 0, 4:
            for attempt in adjourn.attempts(5, backend="gloo"):
                with attempt as group:
                    results.append(train(group, f"faults{faults}", faults))
        assert group.attempt == 4 and torch.equal(results[0], results[-1])
        """,
        ranks=4,
    ).ends(0).never_says("still holds")


def test_a_group_that_is_kept_is_pointed_out_once(run):
    job = run.adjourn(
        """
        kept = []
        for attempt in adjourn.attempts(6):
            with attempt as group:
                kept.append(dist.group.WORLD)
                assert group.attempt == 5
        """
    )
    assert job.ends(0).says("still holds").output.count("still holds") == 1


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "inside"), [(None, "0"), ("1", "1"), ("3", "3")])
def test_nccls_error_handling_is_set_unless_the_user_chose(launcher, chosen, inside):
    launcher(
        """
        name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
        before = os.environ[name]
        for attempt in adjourn.attempts(1):
            with attempt:
                say("inside", os.environ[name])
        assert os.environ[name] == before
        """,
        ranks=1,
        env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": chosen} if chosen else {},
    ).ends(0).says(f"inside {inside}")


@pytest.mark.slow
def test_sigterm_is_never_retried(run):
    job = run.adjourn(
        """
        for attempt in adjourn.attempts(3, on=BaseException):
            with attempt as group:
                say("READY", group.attempt)
                time.sleep(600)
        """,
        "--max-restarts=1",
    )
    job.wait_for("READY 0", 2).send(signal.SIGTERM).ends(143).never_says("READY 1")


@pytest.mark.slow
def test_a_failure_amid_large_transfers_strands_no_rank(run):
    run.adjourn(
        """
        data = [torch.zeros(8 << 20) for _ in range(2)]
        for attempt in adjourn.attempts(30):
            with attempt as group:
                works = [dist.all_reduce(each, async_op=True) for each in data]
                if rank == 1 and group.attempt < 29:
                    time.sleep(0.001 * group.attempt)
                    raise RuntimeError("injected")
                for work in works:
                    work.wait()
        """,
        ranks=3,
    ).ends(0)


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "after"),
    [("break", "pass"), ("return", "pass"), ("done = True", "if done: break")],
    ids=["break", "return", "break after the block"],
)
@pytest.mark.parametrize("items", ["loop", "tqdm.tqdm(loop, disable=True)"])
def test_leaving_a_loop_that_a_variable_holds_is_no_success(run, items, inside, after):
    job = run.adjourn(
        f"""
        import tqdm
        loop = adjourn.attempts(3)
        def train(done=False):
            for attempt in {items}:
                with attempt:
                    dist.barrier()
                    if rank == 1:
                        time.sleep(0.3); raise ValueError("bad batch")
                    {inside}
                {after}
        train()
        say("went on")
        """
    )
    assert job.ends(1).never_says("went on", "retrying").cause["ranks"] == [1]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("items", ["loop", "adjourn.attempts(3)"])
@pytest.mark.parametrize("rest", ["time.sleep(600)", "pass"])
def test_leaving_the_loop_after_a_swallowed_failure_raises_it(run, items, rest):
    job = run.adjourn(
        f"""
        loop = adjourn.attempts(3)
        for attempt in {items}:
            with attempt as group:
                raise ValueError("bad batch")
            if group.attempt == 1:
                break
        {rest}
        """,
        ranks=1,
    )
    assert [entry["cause"]["kind"] for entry in job.ends(1).report["attempts"]] == ["exception"] * 2


@pytest.mark.slow
def test_a_loop_that_could_be_left_retries_and_leaves_the_trace_function_alone(run):
    run.adjourn(
        """
        tracer = lambda *_: None
        sys.settrace(tracer)
        for attempt in adjourn.attempts(3):
            done = False
            with attempt as group:
                say("READY", group.attempt)
                assert group.attempt == 2 or rank == 0, "bad batch"
                dist.barrier()
                done = True
            time.sleep(0.1)
            if done:
                break
        assert sys.gettrace() is tracer
        say("went on")
        """
    ).ends(0).says("READY 1", "READY 2", "went on")


@pytest.mark.slow
def test_a_retry_does_not_inherit_a_mode_that_was_left_half_entered(run):
    run.adjourn(
        """
        layer, x = torch.nn.Linear(2, 2), torch.ones(2)
        for attempt in adjourn.attempts(2, backend="gloo"):
            with attempt as group:
                dist.barrier()
                if group.attempt == 0:  # as when an exception comes at the end of `__enter__`
                    torch.autocast("cpu").__enter__()
                    layer(x)
                    torch.no_grad().__enter__()
                    int("x") if rank else time.sleep(600)
                assert layer(x).requires_grad and layer(x).dtype == torch.float32
                for value in 1, 2:
                    torch.nn.init.constant_(layer.bias, value)
                    with torch.autocast("cpu"):
                        assert layer(0 * x)[0] == value
        """
    ).ends(0)
