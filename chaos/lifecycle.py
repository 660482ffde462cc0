"""How a generated program sets up its process, joins the group and exits.

`programs.py` explains the notation.
"""

# These come before the import of torch.
OPENINGS = {
    "fork-before-init": """
        if rank == $one:
            if (pid := os.fork()) == 0:
                sys.exit(<<0|5>>)
            say(os.waitpid(pid, 0)[1])
    """,
    "closes-descriptors": """
        if rank in $members:
            os.closerange(3, 1024)
        kept += [open(f"$part-{rank}-{n}", "w", buffering=1) for n in range(<<0|4|12>>)]
        for file in kept:
            atexit.register(print, "at exit", file=file)
    """,
    "execs-itself": """
        if rank == $one and "again" not in sys.argv:
            os.execv(sys.executable, [sys.executable, "-u", *sys.argv, "again"])
    """,
}

# Generators. Each runs to a `yield` before init, after init, before the ending, and in `finish`.
SETTINGS = {
    "signal-handler": """
        number, calls = signal.<<SIGURG|SIGURG|SIGUSR1|SIGUSR2|SIGTERM|SIGINT|SIGHUP>>, []
        handler, first = lambda *_: calls.append(1), <<0|0|1>>
        for stage in range(4):
            if stage == first:
                signal.signal(number, handler)
                handled.append(number)
            if stage >= first:
                signal.raise_signal(number)
                say(len(calls), signal.getsignal(number) is handler)
            yield
    """,
    "alarm": """
        signal.signal(signal.SIGALRM, lambda *_: say("alarm"))
        signal.alarm(3000)
        yield from range(<<1|2|3>>)
        say("the alarm is still set:", signal.alarm(0) > 2000)
        signal.raise_signal(signal.SIGALRM)
    """,
    "wakeup-descriptor": """
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        yield from range(<<1|2|3>>)
        say(signal.set_wakeup_fd(-1) == writer)
    """,
    # A dump can crash if a thread enters or leaves a Python function meanwhile. So a full pipe
    # holds it back until the main thread is ready for it.
    "faulthandler-timer": """
        reader, writer = os.pipe2(os.O_NONBLOCK)
        filled = os.write(writer, bytes(1 << 21))
        os.set_blocking(writer, True)
        yield from range(<<0|2>>)
        faulthandler.dump_traceback_later($seconds, file=writer)
        yield
        os.read(reader, filled)
        fired = select.select([reader], [], [], 20)[0]
        faulthandler.cancel_dump_traceback_later()
        say("the timer has fired:", bool(fired))
    """,
    "chdir": """
        yield from range(<<0|1|2>>)
        os.makedirs("$part", exist_ok=True)
        os.chdir("$part")
    """,
    "unflushed-file": """
        yield from range(<<0|1|3>>)
        kept.append(open(f"$part-{rank}", "w"))
        kept[-1].write("x" * <<10|10000>>)
    """,
    "temporary-folder": """
        yield from range(<<0|1|3>>)
        kept.append(tempfile.<<TemporaryDirectory|NamedTemporaryFile>>(suffix=".random"))
    """,
    # Torch names such a group after the number of groups, which must be the same in its members.
    "local-synchronization": """
        yield
        members = [r for r in range(size) if (r in $members) == (rank in $members)]
        kept.append(dist.new_group(members, use_local_synchronization=True))
        say(total(kept[-1]))
    """,
}

INITS = {
    "init-from-environment": """
        pause($one, <<0|0|0|$seconds>>)
        dist.init_process_group("gloo"<<|, timeout=timedelta(seconds=300)|, "env://">>)
    """,
    "init-from-file": """
        dist.init_process_group("gloo", f"file://{beside}/store", rank=rank, world_size=size)
    """,
    "init-from-own-store": """
        descriptor = None
        if rank == $one:
            listener = socket.create_server(("127.0.0.1", 0))
            os.symlink(str(listener.getsockname()[1]), f"{beside}/port")
            descriptor = listener.detach()
        while not os.path.islink(f"{beside}/port"):
            time.sleep(0.02)
        port = int(os.readlink(f"{beside}/port"))
        store = dist.TCPStore("127.0.0.1", port, size, rank == $one, master_listen_fd=descriptor)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        <<del store|kept.append(store)>>
    """,
}

# `main` runs the steps, and ends with a barrier.
ENDINGS = {
    "destroy": """
        main()
        pause($one, <<0|0|$seconds>>)
        dist.destroy_process_group()
        pause($other, <<0|0|$seconds>>)
        finish()
    """,
    "no-destroy": """
        main()
        pause($one, <<0|$seconds>>)
        if <<False|rank == $one|rank == $other>>:
            dist.destroy_process_group()
        finish()
    """,
    "destroy-in-finally": """
        try:
            main()
            <<pass|sys.exit()|sys.exit(0)>>
        finally:
            dist.destroy_process_group()
            finish()
    """,
    "destroy-at-exit": """
        atexit.register(finish)
        atexit.register(dist.destroy_process_group)
        <<pass|atexit.register(dist.barrier)>>
        main()
    """,
    "sys-exit": """
        main()
        <<pass|dist.destroy_process_group()>>
        finish()
        if <<True|rank == $one>>:
            sys.exit(<<0|None|False|256>>)
    """,
    "os-exit": """
        main()
        <<pass|dist.destroy_process_group()>>
        finish()
        if <<True|rank == $one>>:
            os._exit(0)
    """,
    "exec-at-the-end": """
        main()
        <<pass|dist.destroy_process_group()>>
        finish()
        if rank == $one:
            os.execvp("sh", ["sh", "-c", "sleep <<0|$seconds>>; echo [rank $one] replaced"])
    """,
    "thread-outlives-main": """
        def rest():
            threading.main_thread().join()
            pause($one, <<0|$seconds>>)
            say(total())
            dist.barrier()
            <<pass|dist.destroy_process_group()>>
            say("the thread has finished")

        main()
        finish()
        threading.Thread(target=rest).start()
    """,
    "error-caught-around-destroy": """
        main()
        try:
            try:
                if <<True|rank == $one>>:
                    raise <<KeyError|RuntimeError|KeyboardInterrupt>>("handled below")
            finally:
                dist.destroy_process_group()
        except BaseException as error:
            say(repr(error))
        <<pass|say(error_of(dist.destroy_process_group))>>
        finish()
    """,
    "peer-left-before-barrier": """
        main()
        if rank == $one:
            say(error_of(<<dist.barrier|total>>))
        else:
            # A reference, such as DDP's, keeps the connections open until the process exits.
            <<pass|kept.append(dist.group.WORLD)|kept.append(dist.group.WORLD)>>
            <<pass|dist.destroy_process_group()|dist.destroy_process_group()>>
        pause($other, <<0|$seconds|$seconds>>)
        finish()
    """,
    "waited-for-after-destroy": """
        main()
        pause($one, <<0|$seconds>>)
        values = [value(n) for n in range(<<1|20>>)]
        works = [dist.all_reduce(x, async_op=True) for x in values]
        dist.destroy_process_group()
        for work in works:
            work.wait()
        say(values)
        finish()
    """,
}
