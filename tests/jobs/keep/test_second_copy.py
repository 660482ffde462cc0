"""The copy on another node, when its connections are reset or refused."""

import pytest
from harness import events_in, free_port, until
from kept_jobs import ends_equal, toy_script
from node_jobs import c10d, kill_node

pytestmark = pytest.mark.slow

JOB = """
    import psutil, socket
    def outgoing():
        every = psutil.Process().net_connections("tcp")
        served = {each.laddr.port for each in every if each.status == "LISTEN"}
        return {each.fd for each in every if each.raddr and each.laddr.port not in served}
    def reset(descriptors):
        for descriptor in descriptors:
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                if connection.getpeername()[1] != int(os.environ["MASTER_PORT"]):
                    assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    connection.shutdown(socket.SHUT_RDWR)
    connect = socket.create_connection
    socket.create_connection = lambda address, *rest, **more: connect(("127.0.0.1", refused) if rest and os.path.exists("blocked") else address, *rest, **more)
    unused = socket.socket(); unused.bind(("127.0.0.1", 0)); refused = unused.getsockname()[1]
    dist.init_process_group("gloo")
    objects = build(shard=True)
    dist.barrier()
    before = outgoing()
    state = adjourn.keep(**objects, every=5)
    of_keep = outgoing() - before
    def at(moment, step):
        if (moment, step, attempt) == ("start", 7, 0):
            assert of_keep
            reset(of_keep)
        if moment == "start" and not attempt:
            time.sleep(0.05)
            is_over = torch.tensor(os.path.exists("wait") and step > 15 and step % 5 == 2)
            dist.all_reduce(is_over, dist.ReduceOp.MIN)
            is_over and (say("WAITING", step), time.sleep(600))
    last = state.step + 2 if attempt else 10**6
    train(objects, state, last, at)
    check(objects, last, shard=True)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "is_blocked",
    [False, pytest.param(True, marks=pytest.mark.extra)],
    ids=["reset", "refused for a while"],
)
def test_a_lost_node_costs_no_more_after_a_broken_connection(run, is_blocked):
    name, port = toy_script(run, JOB), free_port()
    run.start_method = "spawn" if is_blocked else "forkserver"

    def node(role):
        flags = f"--rdzv-conf=is_host={int(role == 'host')}", "--local-addr=127.0.0.1"
        outputs = f"--events={role}.log", f"--metrics={role}.prom"
        return c10d(run, name, port, 2, *flags, *outputs, "--max-restarts=1")

    def wait_for_metric(value):
        line = f'adjourn_second_copy_missing{{run_id="7",file="{run.folder}/doomed.prom"}} {value}'
        until(lambda: line in (run.folder / "doomed.prom").read_text(), lambda: doomed.output)

    host, doomed = node("host"), node("doomed")
    doomed.wait_for("keeping")
    if is_blocked:
        (run.folder / "blocked").touch()
        doomed.wait_for("state has no second copy, since rank")
        wait_for_metric(1)
        (run.folder / "blocked").unlink()
        doomed.wait_for("the state has a second copy again")
        wait_for_metric(0)
    spare = node("spare").wait_for("is a spare")
    (run.folder / "wait").touch()
    step = int(doomed.wait_for("WAITING").output.partition("WAITING")[2].split()[0])
    told = [
        e["missing"] for e in events_in(run.folder / "doomed.log") if e["event"] == "second_copy"
    ]
    assert told == [True, False] * is_blocked
    kill_node(doomed)
    for job in host, spare:
        ends_equal(job, ranks=1).says(
            f"resuming at step {step - 2} from memory and a peer's memory"
        )
