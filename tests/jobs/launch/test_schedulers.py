"""The command lines and variables with which schedulers start torchrun, or the ranks."""

import itertools
import json
import sys
from pathlib import Path

import pytest
from harness import until
from namespaces import ENVIRONMENT, new_network
from node_jobs import all_end_alike

from adjourn._group.rank_info import locate

RESTARTS_ONCE = """
    dist.init_process_group("gloo")
    dist.barrier()
    assert rank == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "bad batch"
    dist.barrier()
    say("trained with", os.environ["MASTER_ADDR"], os.environ.get("ADJOURN_GLOO_DEFAULT"))
"""
# As a Kubernetes service does, it forwards one port.
SERVICE = """
    import asyncio

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        back, out = await asyncio.open_connection("10.77.0.1", 29500)
        await asyncio.gather(copy(reader, out), copy(back, writer))

    async def main():
        await (await asyncio.start_server(forward, "10.77.0.3", 29500)).serve_forever()

    asyncio.run(main())
"""


@pytest.fixture
def network():
    with new_network() as made:
        made.build(3)
        yield made


def kubeflow(nodes, node, master):
    variables = {"NNODES": nodes, "NODE_RANK": node, "MASTER_ADDR": master, "MASTER_PORT": 29500}
    return ENVIRONMENT | {f"PET_{name}": str(value) for name, value in variables.items()}


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_torchx_on_aws_batch_gives_node_0_localhost(run, network, backend):
    name, jobs = run.write(RESTARTS_ONCE), []
    for node, host in enumerate(["localhost", "10.77.0.1"]):
        flags = ["--rdzv_backend", backend, "--rdzv_endpoint", f"{host}:29500", "--rdzv_id", "app"]
        flags += ["--nnodes", 2, "--tee", 3, "--role", "", "--node_rank", node, "--max_restarts", 1]
        env = ENVIRONMENT | {"PET_LOG_DIR": "logs"}
        jobs.append(run.launch(*flags, name, ranks=1, before=network.on(node), env=env))
    assert len(all_end_alike(jobs, 0)["attempts"]) == 2
    jobs[1].says("[0]:trained with 10.77.0.1 None")


@pytest.mark.slow
def test_kubeflows_master_name_resolves_late(run, network):
    name, hosts, master = run.write(RESTARTS_ONCE), run.folder / "hosts", "job-node-0-0.job"
    hosts.write_text("127.0.0.1 localhost\n")

    def launch(host, nodes, node, ranks):
        options = {"before": network.on(host, hosts), "env": kubeflow(nodes, node, master)}
        return run.launch("--max-restarts=1", name, ranks=ranks, **options)

    jobs = [launch(node, 2, node, ranks=1) for node in range(2)]
    launch(2, 1, 0, ranks=2).ends(0).says(f"trained with {master}", "listens on every interface")
    for job in jobs:
        job.wait_for(f"waiting for the rendezvous at {master}:29500")
    with open(hosts, "a") as file:
        file.write(f"10.77.0.1 {master}\n")
    assert len(all_end_alike(jobs, 0)["attempts"]) == 2


@pytest.mark.slow
def test_the_master_is_behind_a_service(run, network):
    service = run.start(*network.on(2), sys.executable, run.write(SERVICE, "s.py", prelude=""))
    name = run.write(RESTARTS_ONCE)
    jobs = [
        run.launch(
            "--max-restarts=1", name, ranks=1, before=network.on(n), env=kubeflow(2, n, "10.77.0.3")
        )
        for n in range(2)
    ]
    assert len(all_end_alike(jobs, 0)["attempts"]) == 2
    service.kill_all()


@pytest.mark.slow
def test_two_mpi_jobs_that_get_the_same_port_do_not_join_each_other(run, network):
    name = run.write("""
        from datetime import timedelta
        job, seconds, members = os.environ["PMI_KVSNAME"], int(sys.argv[1]), [None, None]
        with adjourn.process_group("gloo", timeout=timedelta(seconds=seconds)):
            dist.all_gather_object(members, job)
        say(*members)
    """)

    def variables(job, rank):
        ranks = {"PMI_RANK": str(rank), "MPI_LOCALRANKID": str(rank)}
        return ENVIRONMENT | ranks | {"PMI_KVSNAME": job, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}

    def start(job, rank, seconds):
        return run.start(*network.on(0), sys.executable, name, seconds, env=variables(job, rank))

    def port(job):
        return locate({}, variables(job, 0)).port

    other = next(f"job{n}" for n in itertools.count() if port(f"job{n}") == port("first"))
    server = start("first", 0, 600)
    sockets = Path(f"/proc/{server.process.pid}/net/tcp")
    until(lambda: f":{port('first'):04X} " in sockets.read_text(), "the first job's store")
    strangers = [start(other, rank, 2) for rank in range(2)]
    strangers[0].ends(1).says("the port is taken. Set another MASTER_PORT.")
    strangers[1].ends(1).says("rank 0 has not joined")
    for job in start("first", 1, 600), server:
        job.ends(0).says("first first")


def test_a_file_timer_expires_and_the_launchers_error_file_says_so(run):
    bystander = run.start("sleep", "600")
    source = f"""
        from torch.distributed.elastic import timer
        client = timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])
        client._send_request(timer.FileTimerRequest({bystander.process.pid}, "stranger", 1, 9))
        with open(os.environ["TORCHELASTIC_TIMER_FILE"], "w") as pipe:
            pipe.write("nonsense\\n")
        with timer.expires(600, "cancelled", client):
            dist.init_process_group("gloo")
        if rank == 1:
            with timer.expires(0.1, "step", client):
                time.sleep(600)
        dist.barrier()
    """
    env = {"TORCHELASTIC_ENABLE_FILE_TIMER": "1", "TORCHELASTIC_ERROR_FILE": "error.json"}
    job = run.adjourn(source, env=env).ends(137).says("because its timer 'step' expired")
    assert job.cause["ranks"] == [1] and bystander.process.poll() is None
    bystander.kill_all()
    error = json.loads((run.folder / "error.json").read_text())["message"]
    assert "timer 'step'" in error["message"] and error["errorCode"] == -9
    assert error["extraInfo"].keys() == {"py_callstack", "timestamp"}
