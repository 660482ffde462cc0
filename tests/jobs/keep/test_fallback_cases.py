"""Scripts whose newest state is spoiled, refused or out of reach. Each judges itself."""

import shutil
import signal

import pytest
from harness import BIN, TESTS, until
from kept_jobs import ends_equal, is_right, launch

CASES = TESTS / "cases" / "fallback"
TORCHAO = BIN.parent / "torchao"  # apart, since transformers would import it


def case(run, name):
    return shutil.copy(CASES / f"{name}.py", run.folder)


@pytest.fixture
def torchao():
    if not TORCHAO.exists():
        pytest.skip("needs torchao, which `make test-slow` installs")
    return {"PYTHONPATH": str(TORCHAO)}


@pytest.mark.parametrize(
    ("name", "words", "start_method"),
    [
        ("restart_gets_nan_weights", "is not finite", "forkserver"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("nan_check_below_commit", "is not finite", "spawn"),
                ("merged_adapter_is_kept_as_the_base", "changed since commit()", "forkserver"),
                ("average_swapped_in_for_validation", "from memory", "spawn"),
                ("folder_is_away_at_the_restart", "big-volume/kept cannot be used", "spawn"),
                ("fsdp1_forward_before_keep", "no step is lost", "forkserver"),
            ]
        ),
    ],
)
def test_one_restart_goes_back_to_a_good_state(run, name, words, start_method):
    run.start_method = start_method
    is_right(run.launch("--max-restarts=1", case(run, name))).says(words)


@pytest.mark.slow
def test_the_folder_never_gets_weights_that_are_not_finite(run):
    script = case(run, "folder_holds_nan_weights")
    run.launch(script).ends(1).says("is not finite")
    (run.folder / "requeued").touch()
    is_right(run.launch(script))


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_ranks_save_when_their_launcher_is_killed(run, start_method):
    run.start_method, script = start_method, case(run, "launcher_is_killed")
    first = run.launch(script)
    until(lambda: len([*run.folder.glob("waiting-*")]) == 2, lambda: first.output)
    first.send(signal.SIGKILL).ends(-9).says("step 32 is saved in")
    (run.folder / "requeued").touch()
    is_right(run.launch(script)).says("no step is lost")


@pytest.mark.slow
def test_fsdp1_with_an_evaluation_after_each_step(run):
    source = """
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
        def work(keep):
            torch.manual_seed(0)
            options = {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
            model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=device, **options)
            optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8)
            state = keep and keep(model=model, optimizer=optimizer)
            for step in state.resume(range(9)) if keep else range(9):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                keep and state.commit()
                with torch.no_grad():
                    score = model(x)
                if keep and (attempt, step) == (0, 5):
                    dist.barrier()
                    raise OSError("a passing fault")
            return score
        dist.init_process_group("gloo")
        say("equal" if torch.equal(work(adjourn.keep), work(None)) else "DIFFERENT")
        dist.destroy_process_group()
    """
    ends_equal(launch(run, source)).says("resuming at step 6 from memory")


@pytest.mark.slow
def test_an_optimizers_state_of_eight_bits(run, torchao):
    script = case(run, "optimizer_state_has_eight_bits")
    is_right(run.launch("--max-restarts=1", script, ranks=1, env=torchao)).says("no step is lost")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("form", ["nf4", "fsdp2"])
def test_quantised_weights_and_sharded_quantised_state(run, torchao, form):
    source = f"""
        import torchao.optim
        from torch.distributed.fsdp import fully_shard
        from torchao.quantization import to_nf4
        torch.compile = lambda function, **_: function  # so that the update needs no compiler
        def work(is_kept):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 3))
            if {form == "fsdp2"}:
                fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
            else:  # a restart makes another, so only the kept one gives equal results
                weight = torch.randn(128, 128) + (attempt if is_kept else 0)
                model.base = nn.Parameter(to_nf4(weight, 64, 16), requires_grad=False)
            optimizer = torchao.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])
            state = is_kept and adjourn.keep(model=model, optimizer=optimizer, every=2)
            for step in range(state.step if state else 0, 7):
                if state and (attempt, step) == (0, 5):
                    dist.barrier()
                    kill()
                x = torch.randn(4, 128)
                optimizer.zero_grad()
                model(x @ model.base.get_original_weight() if {form == "nf4"} else x).square().mean().backward()
                optimizer.step()
                state and state.commit()
            return [getattr(p, "to_local", p.detach)() for p in model[0].parameters()]
        dist.init_process_group("gloo")
        say("RIGHT" if all(map(torch.equal, work(True), work(False))) else "WRONG")
        dist.destroy_process_group()
    """
    job = launch(run, source, ranks=2 if form == "fsdp2" else 1, env=torchao)
    is_right(job).says("resuming at step 4 from memory").never_says("warning: keep")


@pytest.mark.slow
def test_a_finished_training_that_fails_as_it_runs_again_leaves_its_files_as_they_were(run):
    source = """
        for phase in range(2):
            objects = build()
            state = adjourn.keep(**objects)
            train(objects, state, 2)
            if not phase:
                torch.save(attempt, "result.pt")
            if (attempt, phase) in [(0, 1), (1, 0)]:
                raise OSError("a passing fault")
        say("written in attempt", torch.load("result.pt"))
    """
    launch(run, source, ranks=1, restarts=2).ends(0).says("written in attempt 0")
