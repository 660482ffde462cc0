"""What keeps a large state affordable: frozen parameters, replicas, and one fetch for each node."""

import re

import pytest
from harness import free_port
from kept_jobs import ends_equal, launch, lines_of_keep, toy_script
from node_jobs import kill_node, static

pytestmark = pytest.mark.slow

# The frozen layer differs in each new process, so only a restore can bring it back.
LORA = """
    def slots(kind):
        links = [f"/proc/self/fd/{{n}}" for n in os.listdir("/proc/self/fd")]
        found = [e for e in links if os.path.exists(e) and f"adjourn-{{kind}}" in os.readlink(e)]
        return [*{{e.st_ino: e.st_size for e in map(os.stat, found) if e.st_size}}.values()]
    def lora(seed):
        torch.manual_seed(seed)
        base = [nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1024)]
        model = nn.Sequential(*base, nn.Linear(1024, 3))
        model[:3].requires_grad_(False)
        if {shard}:
            from torch.distributed.fsdp import fully_shard
            fully_shard(model)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(rank), random.seed(rank)
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {{"model": model, "optimizer": optimizer, "scheduler": scheduler}}
    def merging(objects, more=lambda *now: None):
        def at(moment, step):
            if (moment, step) == ("updated", 6):
                weight = list(objects["model"].parameters())[2]
                getattr(weight, "_local_tensor", weight).data[5, 7] += 1
            more(moment, step)
        return at
    dist.init_process_group("gloo")
    is_first = not attempt and not os.path.exists("kept/.metadata")
    objects = lora(0 if is_first else 1 + attempt)
    state = adjourn.keep(**objects, every=2, folder="kept")
    def faults(moment, step):
        if moment == "start" and step == 5 and is_first:
            say("SLOTS", len(slots("base")), max(slots("shard" if {shard} else "weights")) < 200_000)
        if moment == "start" and (attempt, step) in [(0, 5), (1, 9)] and "CALM" not in os.environ:
            dist.barrier()
            kill() if rank else dist.barrier()
    train(objects, state, 12, merging(objects, faults))
    calm = lora(0)
    train(calm, None, 12, merging(calm))
    say("equal" if all(map(torch.equal, tensors(objects).values(), tensors(calm).values())) else "DIFFERENT")
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_frozen_parameters_are_copied_once_and_one_that_changes_is_kept(fresh, shard):
    job = launch(fresh, LORA.format(shard=shard)).ends(137)
    job.says("is frozen and copied once; a node holds", "SLOTS 1 True", "step 8 is saved" * shard)
    sizes = sorted(each.stat().st_size for each in (fresh.folder / "kept").glob("*-base-0.distcp"))
    assert len(sizes) == 1 and sizes[0] > 4e6 / (1 + shard)
    job = ends_equal(launch(fresh, LORA.format(shard=shard), env={"CALM": "1"}))
    job.says(f"resuming at step {8 if shard else 9} from {fresh.folder}/kept")


HSDP = """
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    def hsdp():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
        for each in model[0], model[2], model:
            fully_shard(each, mesh=mesh)
        torch.manual_seed(rank), random.seed(rank)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {{"model": model, "optimizer": optimizer, "scheduler": scheduler}}
    def drifting(objects, more=lambda *now: None):
        def at(moment, step):
            if {drifts} and moment == "updated":
                objects["model"][0].weight.detach().to_local().add_(0.01 * rank)
            more(moment, step)
        return at
    objects = hsdp()
    state = adjourn.keep(**objects, folder="kept", every={every})
    def faults(moment, step):
        if (attempt, moment, step, rank) in {faults}:
            time.sleep(0.5)  # so that the others have got as far as they can
            kill()
    train(objects, state, 16, drifting(objects, faults))
    calm = hsdp()
    train(calm, None, 16, drifting(calm))
    say("equal" if all(map(torch.equal, tensors(objects).values(), tensors(calm).values())) else "DIFFERENT")
    dist.barrier()
    sys.exit(3)
"""


def test_under_hsdp_a_dead_ranks_shard_comes_from_its_replica(run):
    faults = [(0, "start", 3, 1), (1, "updated", 6, 2), (2, "committed", 9, 0)]
    source = HSDP.format(drifts=False, every=10**6, faults=faults)
    job = launch(run, source, ranks=4, restarts=3).ends(3)
    assert job.lines.count("equal") == 4 and lines_of_keep(job) == [
        *(f"resuming at step {step} from memory; no step is lost" for step in (3, 7, 10)),
        f"step 16 is saved in {run.folder}/kept",
    ], job.output
    shards = sorted(each.name[-8] for each in (run.folder / "kept").glob("*-16-shard-*"))
    assert shards == ["0", "1"]


def test_hsdp_replicas_that_drift_apart_are_kept_apart(run):
    source = HSDP.format(drifts=True, every=2, faults=[(0, "start", 13, 3)])
    job = launch(run, source, ranks=4).ends(3).says("resuming at step 12 from memory")
    assert job.lines.count("equal") == 4, job.output


FETCH = """
    from adjourn._keep import mirror
    received, read_into = [], mirror.Client.read_into
    mirror.Client.read_into = lambda *a: (received.append(len(a[-1])), read_into(*a))
    dist.init_process_group("gloo")
    model = nn.ParameterList(torch.zeros(10**6) for _ in range(20))
    state = adjourn.keep(model=model)
    for step in range(state.step, 5):
        if (attempt, step) == (0, 3):
            dist.barrier(), say("WAITING"), time.sleep(600)
        with torch.no_grad():
            for number, weight in enumerate(model):
                weight += number
        state.commit()
    assert all(weight.eq(5 * number).all() for number, weight in enumerate(model))
    say("received", sum(received))
    dist.destroy_process_group()
"""


def test_a_new_node_fetches_the_state_once_for_all_its_ranks(run):
    name, port = toy_script(run, FETCH), free_port()

    def node(is_host):
        flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=7"
        more = f"--rdzv-conf=is_host={is_host}", "--local-addr=127.0.0.1", "--max-restarts=1"
        return run.launch("--nnodes=2", *flags, *more, name, env={"ADJOURN_SOCKET_IFNAME": "lo"})

    host, doomed = node(1), node(0).wait_for("WAITING", 2)
    spare = node(0).wait_for("is a spare")
    kill_node(doomed)
    host.ends(0).says("resuming at step 3 from memory and a peer's memory; no step is lost")
    received = sum(map(int, re.findall(r"received (\d+)", spare.ends(0).output)))
    assert 80e6 < received < 81e6


def test_an_unknown_interface_is_named(run):
    source = """
        dist.init_process_group("gloo")
        adjourn.keep(**build())
    """
    job = launch(run, source, restarts=0, env={"ADJOURN_SOCKET_IFNAME": "ib9"}).ends(1)
    job.says("ADJOURN_SOCKET_IFNAME names no interface with an address on", "`ip address`")


def test_a_last_save_that_cannot_fit_is_foreseen_and_memory_stays_as_stated(run):
    source = """
        import psutil
        model = nn.ParameterList(torch.zeros(10**6) for _ in range(10))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
        state = adjourn.keep(folder="kept", every=3)
        for step in range(10):
            sum(weight.sum() for weight in model).backward()
            optimizer.step()
            state.commit()
        links = [f"/proc/self/fd/{n}" for n in os.listdir("/proc/self/fd")]
        slots = [e for e in links if os.path.exists(e) and "memfd:adjourn" in os.readlink(e)]
        sizes = {os.stat(each).st_ino: os.stat(each).st_blocks * 512 for each in slots}
        say("held", sum(sizes.values()) // 10**6)
    """
    job = launch(run, source, "--shutdown-timeout=0.001", ranks=1).ends(0)
    job.says("a node holds 160 MB of copies, and at most 240 MB", "held 160")
    assert job.output.count("which is more than the 0.001 s of --shutdown-timeout") == 1


def test_two_nodes_share_the_parts_of_a_large_state_and_stock_dcp_reads_them(run):
    source = """
        import torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        model = torch.nn.ParameterList(torch.zeros(10**7) for _ in range(5))
        model.frozen = torch.nn.Parameter(torch.rand(10**6, generator=torch.manual_seed(0)), False)
        state = adjourn.keep(model=model, folder="kept")
        if os.path.exists("kept/.metadata"):
            loaded = {"model": {n: torch.empty_like(t) for n, t in model.state_dict().items()}}
            dcp.load(loaded, checkpoint_id="kept")
            assert all(torch.equal(loaded["model"][n], t) for n, t in model.state_dict().items())
            say("agrees", [int(each[-1]) for each in model[:5]])
            dist.barrier(), os._exit(0)
        with torch.no_grad():
            for number in range(5):
                model[number].add_(number)
        state.commit()
        dist.barrier()
        sys.exit(3)
    """
    assert "step 1 is saved in" in "".join(job.ends(3).output for job in static(run, source))
    assert len([*(run.folder / "kept").glob("*-weights-0.part-*")]) == 2
    run.launch(run.write(source)).ends(0).says("agrees [0, 1, 2, 3, 4]")
