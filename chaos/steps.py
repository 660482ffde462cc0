"""What a generated program does between init and its ending. `programs.py` explains the notation.

Every rank runs each step. A step leaves no work in flight and no child, and the default group
usable. A new group is used before it is destroyed, or a peer could still be connecting to it.
"""

GROUPS = {
    "collectives": """
        values = [value() for _ in range(size)]
        dist.all_gather(values, value($number))
        dist.broadcast(values[0], $one)
        objects = [None] * size
        dist.all_gather_object(objects, ["x"] * rank)
        say(values, objects, total())
    """,
    "subgroup": """
        group = dist.new_group($members)
        if rank in $members:
            say(total(group))
            <<dist.destroy_process_group(group)|kept.append(group)|del group>>
    """,
    "groups-destroyed-in-any-order": """
        groups = [dist.new_group() for _ in range(<<2|3|5>>)]
        say([total(group) for group in groups])
        random.Random($number + rank).shuffle(groups)
        for group in groups[<<0|1|rank>>:]:
            dist.destroy_process_group(group)
    """,
    "groups-used-in-any-order": """
        pairs = [(dist.new_group(), value(n)) for n in range(3)]
        order = random.Random($number + rank).sample(pairs, 3)
        pause($one, <<0|0|$seconds>>)
        for work in [dist.all_reduce(x, group=group, async_op=True) for group, x in order]:
            work.wait()
        say([x for _, x in pairs])
    """,
    "ddp": """
        torch.manual_seed($number + rank)
        group = <<None|dist.new_group()>>
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.<<ReLU()|BatchNorm1d(8)>>)
        model = torch.nn.parallel.DistributedDataParallel(
            net, process_group=group, find_unused_parameters=<<False|True>>
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with <<contextlib.nullcontext()|model.join()>>:
            for step in range(<<2|5>>):
                optimizer.zero_grad()
                model(torch.randn(3, 4)).square().mean().backward()
                optimizer.step()
        torch.save(net.state_dict(), f"$part-{rank}.pt")
        say(net[0].weight.sum().item())
    """,
    "ring": """
        received = value()
        pause($one, <<0|$seconds>>)
        work = dist.isend(value($number), (rank + 1) % size)
        <<dist.recv(received, (rank - 1) % size)|dist.irecv(received, (rank - 1) % size).wait()>>
        work.wait()
        say(received)
    """,
    "send-and-reply": """
        x = value()
        if rank == $one:
            dist.send(x, $other, tag=$number)
            dist.recv(x, $other)
        elif rank == $other:
            dist.recv(x, $one, tag=$number)
            pause($other, <<0|$seconds>>)
            dist.send(x * 2, $one)
        say(x, total())
    """,
}

THREADS = {
    "collectives-in-threads": """
        groups = [dist.new_group() for _ in range(<<1|2|3>>)]
        pause($one, <<0|$seconds>>)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            sums = pool.map(total, groups)
            say(total(), list(sums))
    """,
    "thread-ends-the-wait": """
        # The main threads wait for each other, until a thread of one rank makes the missing call.
        side, sums = dist.new_group(), []
        if rank == $one:
            timer = threading.Timer($seconds, lambda: sums.append(total(side)))
            timer.start()
            say(total())
            timer.join()
        else:
            sums.append(total(side))
            say(total())
        say(sums)
    """,
}

ASYNCHRONOUS = {
    "future-beside-a-collective": """
        side, future, x = dist.new_group(), torch.futures.Future(), value()
        if rank == $one:
            work = dist.all_reduce(x, group=side, async_op=True)
            threading.Timer($seconds, future.set_result, ["set"]).start()
            say(future.wait(), total())
            work.wait()
        else:
            say(total())
            dist.all_reduce(x, group=side)
        say(x)
    """,
    "waited-for-late": """
        x = value($number)
        work = dist.all_reduce(x, async_op=True)
        pause($one, <<0|$seconds>>)
        say(total())
        <<work.wait()|work.get_future().wait()>>
        say(x)
    """,
    "never-waited-for": """
        group, values = <<None|dist.new_group()>>, [value(n) for n in range(<<1|20>>)]
        for x in values:
            dist.all_reduce(x, group=group, async_op=True)
        dist.barrier(group)  # gloo's barrier waits for earlier work
        say(values)
    """,
    "waited-for-after-subgroup": """
        group, values = dist.new_group(), [value(n) for n in range(<<1|20>>)]
        pause($one, <<0|$seconds>>)
        works = [dist.all_reduce(x, group=group, async_op=True) for x in values]
        dist.destroy_process_group(group)
        for work in works:
            work.wait()
        say(values)
    """,
}

# A call with a short timeout never succeeds, so the outcome does not depend on the load.
HANDLED_ERRORS = {
    "timeout-and-retry": """
        for attempt, limit in enumerate([<<4|5>>, 600]):
            dist.barrier()  # the short timeout also applies to connecting
            group = dist.new_group(timeout=timedelta(seconds=limit))
            try:
                if attempt == 0 and rank == $one:
                    raise MemoryError
                ok = torch.tensor(total(group))
            except (RuntimeError, MemoryError):
                ok = torch.tensor(0.0)
            dist.all_reduce(ok, op=dist.ReduceOp.MIN)
            say(attempt, ok)
            <<pass|dist.destroy_process_group(group)>>
    """,
    "peer-left-the-subgroup": """
        dist.barrier()
        group = dist.new_group([$one, $other], timeout=timedelta(seconds=5))
        dist.barrier()
        if rank == $one:
            say(error_of(<<dist.barrier|total>>, group))
        elif rank == $other:
            dist.destroy_process_group(group)
            <<del group|kept.append(group)>>
        say(total())
    """,
    "monitored-barrier": """
        pause($one, <<0|$seconds>>)
        dist.monitored_barrier(timeout=timedelta(seconds=600), wait_all_ranks=<<False|True>>)
        say(total())
    """,
    "monitored-barrier-times-out": """
        group = dist.new_group([0, size - 1])
        dist.barrier()
        if rank == 0:
            say(error_of(dist.monitored_barrier, group, timedelta(seconds=$seconds)))
        say(total())
    """,
    "wait-with-timeout": """
        side, x = dist.new_group(), value()
        if rank == $one:
            work = dist.all_reduce(x, group=side, async_op=True)
            say(error_of(work.wait, timedelta(seconds=$seconds)), total())
            work.wait()
        else:
            say(total())
            dist.all_reduce(x, group=side)
        say(x)
    """,
    "subgroup-destroyed-twice": """
        group = dist.new_group()
        say(total(group))
        for _ in range(<<2|1 + (rank == $one)>>):
            say(error_of(dist.destroy_process_group, group))
    """,
    "bad-argument": """
        if rank == $one:
            say(error_of(<<dist.all_reduce, "text"|dist.init_process_group, "gloo">>))
        say(total())
    """,
}

CHILDREN = {
    "subprocess": """
        if rank in $members:
            command = ["sh", "-c", "echo $$RANK; <<exit 0|exit 3|kill -TERM $$$$>>"]
            child = subprocess.run(command, stdout=subprocess.PIPE)
            say(child.returncode, child.stdout)
        say(total())
    """,
    "fork": """
        if rank in $members:
            if (pid := os.fork()) == 0:
                say("in the child")
                <<pass|signal.raise_signal(signal.SIGTERM)>>
                os._exit(<<0|7>>)
            say(os.waitpid(pid, 0)[1])
        say(total())
    """,
    "multiprocessing": """
        target, argument = <<say, "in the child"|sys.exit, 3|int, "not a number">>
        child = multiprocessing.get_context("fork").Process(target=target, args=[argument])
        child.start()
        child.join()
        say(child.exitcode, total())
    """,
    "terminated-child": """
        context = multiprocessing.get_context("fork")
        child = context.Process(target=time.sleep, args=[600], daemon=<<False|True>>)
        child.start()
        say(total())
        # The child would inherit a handler of the script's, and survive.
        child.kill() if signal.SIGTERM in handled else child.<<terminate|terminate|kill>>()
        child.join()
        say(child.exitcode)
    """,
    "data-loader": """
        loader = torch.utils.data.DataLoader(
            range(8), batch_size=4, num_workers=<<1|2>>, multiprocessing_context="fork"
        )
        for batch in loader:
            dist.all_reduce(batch)
            say(batch)
    """,
    "child-beside-a-collective": """
        side, x = dist.new_group(), value()
        if rank == $one:
            work = dist.all_reduce(x, group=side, async_op=True)
            child = subprocess.Popen(["sleep", "$seconds"], stdout=subprocess.PIPE)
            <<os.wait()|os.wait()|child.wait()|child.stdout.read()>>
            say(total())
            work.wait()
            child.communicate()
        else:
            say(total())
            dist.all_reduce(x, group=side)
        say(x)
    """,
}

PAUSES = {
    "slow-rank": """
        pause($one, $seconds)
        say(<<total()|dist.barrier()|total(dist.new_group())>>)
    """,
    "stopped-rank": """
        pid = child = os.getpid()
        if rank == $one and (child := os.fork()) == 0:
            for number, seconds in (signal.SIGSTOP, $seconds), (signal.SIGCONT, 0):
                if os.getppid() == pid:
                    os.kill(pid, number)
                time.sleep(seconds)
            os._exit(0)
        pause($other, <<0|1>>)
        say(<<total()|rank>>)
        if rank == $one:
            say(os.waitpid(child, 0)[1])
        say(total())
    """,
}

STEPS = GROUPS | THREADS | ASYNCHRONOUS | HANDLED_ERRORS | CHILDREN | PAUSES
