"""Waits that torch ends with an error which the program may catch."""

import inspect

import pytest
import torch.distributed as dist

SHORT = 'from datetime import timedelta; dist.init_process_group("gloo"); group = dist.new_group(timeout=timedelta(seconds={}))\n'
CIRCLE = "dist.barrier(group if rank == 0 else None)"


def test_a_short_timeout_that_nothing_catches_does_not_delay_the_proof(run):
    source = SHORT.format(500) + f"try: {CIRCLE}\nexcept KeyError: pass\nexcept Exception: raise"
    run.adjourn(source).ends(1).says("wait for each other in a circle")


@pytest.mark.slow
def test_a_handler_does_not_delay_the_proof_if_no_timeout_is_short(run):
    source = SHORT.format(1800) + f"try: {CIRCLE}\nexcept RuntimeError: pass"
    run.adjourn(source).ends(1).says("wait for each other in a circle")


@pytest.mark.slow
def test_a_deadlock_that_was_left_to_a_timeout_is_named_when_that_is_not_caught(run):
    job = run.adjourn(SHORT.format(8) + f"with torch.no_grad(): {CIRCLE}").ends(1)
    assert job.says("wait for each other in a circle").cause["kind"] == "mismatch"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        "dist.barrier(dist.new_group(timeout=timedelta(seconds=5)))",
        "dist.barrier(other, timeout=timedelta(seconds=5))",
        "dist.barrier(other, async_op=True, timeout=timedelta(seconds=5)).wait()",
    ],
    ids=["in new_group", "of one call", "of an asynchronous call"],
)
def test_a_timeout_that_is_caught_inside_a_block_ends_the_wait(run, wait):
    if "other" in wait and "timeout" not in inspect.signature(dist.barrier).parameters:
        pytest.skip("this torch's barrier takes no timeout")
    run.adjourn(
        f"""
        import contextlib; from datetime import timedelta
        with adjourn.process_group():
            other = dist.new_group()
            if rank == 0:
                with contextlib.suppress(RuntimeError):
                    {wait}
            dist.barrier()
        """
    ).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_work_that_only_one_rank_has_issued_does_not_hold_up_success(run):
    run.adjourn(
        """
        for _ in range(2):
            with adjourn.process_group():
                kept = dist.group.WORLD, dist.new_group()
                work = dist.all_reduce(torch.ones(1), group=kept[rank], async_op=True)
        """
    ).ends(0).never_says("adjourn:")
