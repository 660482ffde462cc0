"""The flags of `adjourn run` do what torchrun's do."""

import json
import os
import socket
import sys

import pytest
from harness import free_port


def test_a_usage_error_is_one_line_and_starts_nothing(run):
    name = run.write("open('started', 'w')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, text in [
            (["--master-port", port, name], f"port {port}"),
            (["missing.py"], "missing.py"),
            (["--nproc-per-node=nonesuch", name], "nonesuch"),
        ]:
            assert len(run.launch(*arguments).ends(2).says(text).lines) == 1
    low = run.launch(name, before=["sh", "-c", 'ulimit -n 24 && exec "$@"', "sh"])
    assert len(low.ends(2).says("limit on open files is 24", "ulimit -n").lines) == 1
    assert not (run.folder / "started").exists()


@pytest.mark.slow
def test_a_low_soft_limit_on_open_files_is_raised(run):
    before = ["sh", "-c", 'ulimit -Sn 24 && exec "$@"', "sh"]
    run.adjourn("dist.init_process_group('gloo'); dist.barrier()", before=before).ends(0)


@pytest.mark.slow
def test_the_environment_is_torchruns(run):
    source = "import json; json.dump(dict(os.environ), open(f'{sys.argv[1]}{rank}', 'w'))"
    flags = [
        "--nproc_per_node=2",
        "--max-restarts=2",
        "--role=trainer",
        "--master-port",
        free_port(),
    ]
    name = run.write(source)
    run.start(sys.executable, "-m", "torch.distributed.run", *flags, name, "theirs").ends(0)
    run.command("run", *flags, name, "ours").ends(0)
    for rank in range(2):
        theirs, ours = (
            json.loads((run.folder / f"{who}{rank}").read_text()) for who in ("theirs", "ours")
        )
        differing = {name for name in theirs if theirs[name] != ours.get(name)}
        assert differing == {"TEST_MARK", "TORCHELASTIC_ERROR_FILE"}


@pytest.mark.slow
def test_logs_are_redirected_teed_and_filtered(run):
    job = run.adjourn(
        """
        print("out", rank); print("err", rank, file=sys.stderr)
        dist.init_process_group("gloo")
        dist.barrier()
        assert rank != 2, "bad batch"
        """,
        *["--log-dir=logs", "--tee=1", "--redirects=2", "--local-ranks-filter=0,2"],
        "--duplicate-stdout-filters=out 2",
        ranks=3,
    )
    job.ends(1).says("[default0]:out 0", "[default2]:out 2").never_says("out 1", "err ")
    assert job.output.count("Traceback") == 1
    (attempt,) = (run.folder / "logs").glob("*/attempt_0")
    assert (attempt / "1" / "stdout.log").read_text().startswith("out 1\n")
    assert "AssertionError: bad batch" in (attempt / "2" / "stderr.log").read_text()
    assert (attempt / "filtered_stdout.log").read_text() == "[default2]:out 2\n"


@pytest.mark.slow
def test_without_filters_all_output_is_teed(fresh):
    source = (
        'import os, sys; r = os.environ["RANK"]; print("out", r); print("err", r, file=sys.stderr)'
    )
    name = fresh.write(source, prelude="")
    fresh.launch("--log-dir=logs", "--tee=3", name).ends(0).says("[default1]:out 1", ":err 1")


def test_a_command_that_is_not_python(run):
    script = (
        'echo "rank $RANK of $WORLD_SIZE"; if [ $RANK = 1 ]; then sleep 0.3; exit 5; fi; sleep 600'
    )
    job = run.launch("--no-python", "sh", "-c", script).ends(5).says("rank 0 of 2")
    assert job.cause["ranks"] == [1]


@pytest.mark.slow
def test_the_library_under_a_shell_wrapper(run):
    name = run.write(
        """
        with adjourn.process_group():
            assert sys.argv[1] == "first" or rank == 0, "bad batch"
            dist.barrier()
        """
    )
    script = f"{sys.executable} {name} first && {sys.executable} {name} second"
    job = run.launch("--no-python", "sh", "-c", script).ends(1)
    assert (job.cause["kind"], job.cause["ranks"]) == ("exception", [1])
    assert job.output.count("Traceback") == len(job.report["attempts"]) == 1


@pytest.mark.slow
def test_counting_cpus_and_giving_each_rank_one_gpu(run):
    env = {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{n}" for n in range(512))}
    source = "say('sees', os.environ['CUDA_VISIBLE_DEVICES'], os.environ['LOCAL_RANK'])"
    run.adjourn(source, "--virtual-local-rank", ranks="auto", env=env).ends(0).says("sees GPU-0 0")


@pytest.mark.slow
def test_numa_binding_with_a_stand_in_for_the_gpus_topology(run):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    launcher = f"""
        from torch.numa import binding
        from adjourn._cli import main
        binding._node_get_logical_cpus_to_bind_to = lambda **index: {{{cpus}[-sum(index.values())]}}
        sys.exit(main())
    """
    script = run.write(
        "import os; open(os.environ['RANK'], 'w').write(str(os.sched_getaffinity(0))); os.write(1, b'ran\\n')",
        prelude="",
    )
    flags = ["--numa-binding=node", "--nproc-per-node=2"]
    run.start(sys.executable, run.write(launcher, "launch.py"), "run", *flags, script).ends(0).says(
        "ran\n"
    )
    assert [(run.folder / rank).read_text() for rank in "01"] == [str({cpus[0]}), str({cpus[-1]})]


@pytest.mark.slow
def test_numa_binding_without_a_gpu_is_refused(run):
    job = run.adjourn("say('ran')", "--numa-binding=node", env={"CUDA_VISIBLE_DEVICES": ""})
    job.ends(2).says("--numa-binding cannot be applied").never_says("ran\n", "Traceback")


@pytest.mark.slow
def test_a_logs_specs_plug_in(fresh):
    plugin = "from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs as Specs"
    fresh.write(plugin, "site/mine.py", prelude="")
    fresh.write("Name: mine\nVersion: 1\n", "site/mine-1.dist-info/METADATA", prelude="")
    fresh.write(
        "[torchrun.logs_specs]\nmine = mine:Specs\n",
        "site/mine-1.dist-info/entry_points.txt",
        prelude="",
    )
    flags = ["--logs-specs=mine", "--log-dir=logs", "--tee=1", "--max-restarts=1"]
    job = fresh.launch(
        *flags, fresh.write("print('hello')", prelude=""), env={"PYTHONPATH": "site"}
    )
    job.ends(0).says("[default1]:hello", "no standbys with --logs-specs")
