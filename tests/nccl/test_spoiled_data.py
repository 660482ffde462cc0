"""Whoever reads from the GPU after an abort gets an exception, never the unreduced tensor."""

import pytest
from machine import launch, require

# Rank 0 goes on below with a collective queued that can never complete.
DOOMED = """
        x = torch.ones(1, device=gpus.mine)
        dist.all_reduce(x); x.item()
        if rank == 1:
            time.sleep(0.5)
            raise ValueError("bad batch")
        dist.all_reduce(x)
"""
OPENED = "\n        torch.cuda.set_device(gpus.mine); dist.init_process_group('nccl')" + DOOMED


def indented(source, spaces):
    return source.replace("\n        ", "\n        " + " " * spaces)


def test_without_adjourn_an_abort_hands_over_the_unreduced_tensor(run):
    require(2, simulated=True)
    source = f"""
        import gpus, threading; os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"{OPENED.replace("0.5", "60")}
        threading.Timer(0.5, dist.group.WORLD.abort).start()
        say("READ", x.item())
        os._exit(1)
    """
    run.torchrun(source).ends(1).says("READ 2.0")


def test_no_way_of_reading_works_in_a_handler_and_the_last_checkpoint_stays_whole(run):
    (run.folder / "last.pt").write_text("good")
    ways = [
        "x.item()",
        "x.tolist()",
        "x.cpu()",
        "x.to('cpu')",
        "x.numpy(force=True)",
        "float(x)",
        "bool(x)",
        "str(x)",
        "torch.zeros(1).copy_(x)",
        "pickle.dumps(x)",
        "torch.cuda.synchronize()",
        "torch.cuda.current_stream().synchronize()",
        "torch.save({'weights': x}, 'last.pt')",
    ]
    job = launch(
        run,
        f"""{OPENED}
        import pickle
        try:
            x.item()
        except Exception:
            for way in {ways}:
                try:
                    say("READ", way, eval(way))
                except adjourn.PeerFailed:
                    say("refused", way)
            torch.save(torch.ones(1).to(torch.half), "host.pt")
            raise
        """,
    )
    job.ends(1).says(*(f"refused {way}" for way in ways)).never_says("READ")
    assert (run.folder / "last.pt").read_text() == "good" and (run.folder / "host.pt").exists()


def test_threads_that_wait_or_read_later_get_an_exception_and_the_retry_goes_on(run):
    job = launch(
        run,
        f"""
        def guarded(read):
            try:
                say("READ", read())
            except adjourn.PeerFailed:
                say("refused")
        def test():
            if x > 0:
                return True
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
        aborted, savers = threading.Event(), []
        for attempt in adjourn.attempts(2):
            with attempt as group:
                if group.attempt:
                    say("second attempt", torch.ones(1, device=group.device).item())
                    continue{indented(DOOMED, 8)}
                for read in (lambda: x.cpu()), test, (lambda: aborted.wait() and x.item()):
                    savers.append(threading.Thread(target=guarded, args=[read]))
                    savers[-1].start()
                time.sleep(60)
            aborted.set()
            for saver in savers:
                saver.join()
        """,
    )
    job.ends(0).never_says("READ")
    assert (job.lines.count("refused"), job.lines.count("second attempt 1.0")) == (3, 2)


def test_the_stream_stays_blocked_if_a_thread_is_in_a_call_that_we_do_not_know(run):
    job = launch(
        run,
        f"""{OPENED}
        def compare():
            same = torch.equal(x, x)
            say("READ", same)
        threading.Thread(target=compare, daemon=True).start()
        x.item()
        """,
    )
    job.ends(1).says("rank 0 is blocked").never_says("READ", "in time")


def test_the_gpu_is_usable_again_once_the_failure_has_been_handled(run):
    launch(
        run,
        f"""
        try:
            with adjourn.process_group():{indented(DOOMED, 8)}
                x.item()
        except adjourn.PeerFailed:
            try:
                say("READ", x.item())
            except adjourn.PeerFailed:
                say("refused")
        except ValueError:
            pass
        say("goes on with", torch.full((1,), 7, device=gpus.mine).item(), "cpu" in vars(torch.Tensor), "on", rank)
        """,
    ).ends(0).says("refused", "goes on with 7 False on 0", "goes on with 7 False on 1").never_says(
        "READ"
    )


def test_work_that_every_rank_has_queued_is_finished_and_can_be_saved(run):
    job = launch(
        run,
        """
        try:
            with adjourn.process_group() as group:
                dist.barrier()
                torch.cuda._sleep(10**7)
                dist.all_reduce(x := torch.ones(1, device=group.device))
                open(f"queued{rank}", "w").close()
                while not os.path.exists("queued0"):
                    time.sleep(0.001)
                assert rank == 0, "enough"
                time.sleep(60)
        except (AssertionError, adjourn.PeerFailed):
            say("saved", x.item())
        """,
    )
    assert job.ends(0).lines.count("saved 2.0") == 2, job.output


@pytest.mark.parametrize("wait", ["x.item()", "dist.barrier()"])
def test_a_doomed_collective_inside_uninterrupted_is_not_waited_out(run, wait):
    launch(
        run,
        f"""
        with adjourn.process_group() as group:
            dist.barrier()
            if rank == 1:
                time.sleep(0.5)
                raise ValueError("bad batch")
            with group.uninterrupted(timeout=3600):
                dist.all_reduce(x := torch.ones(1, device=group.device))
                {wait}
                say("READ")
        """,
    ).ends(1).never_says("READ", "in time", "is blocked")
