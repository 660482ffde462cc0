"""`adjourn run` takes torchrun's command lines."""

import pytest

from adjourn._cli import run as cli
from adjourn._cli.flags import parser
from adjourn._launch.agent import environment
from adjourn._model.cause import UsageError


def test_every_spelling_of_every_torchrun_flag_is_known():
    from torch.distributed.run import get_args_parser

    theirs = {
        name: action.nargs
        for action in get_args_parser()._actions
        for name in action.option_strings
    }
    ours = {name: action.nargs for action in parser()._actions for name in action.option_strings}
    assert theirs.items() <= ours.items()


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--nproc-per-node=0"], "--nproc-per-node"),
        (["--max-restarts=-1"], "--max-restarts"),
        (["--master-port=70000"], "--master-port"),
        (["--tee=4"], "--tee"),
        (["--local-ranks-filter=a"], "--local-ranks-filter"),
        (["--signals-to-handle=SIGNOPE"], "SIGNOPE"),
        (["--hang-timeout=nan"], "--hang-timeout"),
        (["--nnodes=3:2"], "MIN above MAX"),
        (["--node-rank=1"], "--node-rank"),
        (["--progress-timeout=0"], "--progress-timeout"),
        (["--events=no/such/folder/log"], "--events: cannot write"),
        (["--metrics=."], "--metrics: . is a folder"),
        (["--events=same", "--report=./same"], "--report and --events both name"),
        (["--print-completion=zsh"], "--print-completion"),
        (["--report=/no/such/folder/report.json"], "--report"),
        ([f"--log-dir={__file__}/logs"], "--log-dir"),
        (["-m", "--no-python"], "exclude each other"),
        (["-m"], "not a module"),
        (["--no-python"], "not an executable"),
        (["--restart-wait=-1"], "--restart-wait"),
        (["--stop-after-repeats=0"], "--stop-after-repeats"),
        (["--refill-after=1h"], "--refill-after"),
        (["--frobnicate"], "--frobnicate"),
        (["--master-addr=a..b"], "--master-addr"),
        (["--master-addr=node:29500"], "--master-addr"),
        (["--local-addr=10.0.0.256"], "--local-addr"),
        (["--rdzv-endpoint=a b:1"], "--rdzv-endpoint"),
        (["--rdzv-endpoint=a:70000"], "--rdzv-endpoint"),
        (["--nnodes=2", "--rdzv-conf=timeout=soon"], "timeout must be a whole number"),
        (["--nnodes=2", "--rdzv-conf=run_id=7"], "Use --rdzv-id"),
        (["--log-dir=/proc/x"], "--log-dir"),
        (["--log-dir=" + "x" * 300], "--log-dir"),
        (["--report=/proc/x"], "--report"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, text):
    with pytest.raises(UsageError, match=text) as caught:
        cli.parse([*flags, __file__])
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "flag",
    [
        "--monitor-interval=1",
        "--start-method=fork",
        "--exit-barrier-timeout=9",
        "--rdzv-conf=a=b",
        "--refill-after=9",
    ],
)
def test_a_flag_without_effect_is_named(flag):
    (note,) = cli.parse([flag, __file__])[1]
    assert flag.partition("=")[0] in note


def test_pet_variables_are_defaults(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    monkeypatch.setenv("PET_MAX_RESTARTS", "4")
    monkeypatch.setenv("PET_MODULE", "1")
    job, _ = cli.parse(["--max_restarts=5", "json.tool", "--max-restarts", "6"])
    assert (job.processes, job.max_restarts, job.program.kind) == (3, 5, "module")
    assert job.program.arguments == ("--max-restarts", "6")


def test_our_flags_do_not_claim_the_scripts():
    arguments = ("--restart", "--ref", "--stop", "--close", "--r", "--n=1", "-h", "--", "-t")
    for flags in [], ["--role", ""], ["-t", "3", "--cold"], ["-r3", "--nproc", "2", "--"]:
        assert cli.parse([*flags, __file__, *arguments])[0].program.arguments == arguments


def test_our_flags_do_not_make_an_abbreviation_of_torchruns_ambiguous():
    job, _ = cli.parse(["--nnode=2", "--node", "1", "--re=3", "--close", "4", __file__])
    assert (job.rendezvous.node_rank, job.logs.redirects, job.close_timeout) == (1, "3", 4)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "many")
    with pytest.raises(UsageError, match="PET_NNODES"):
        cli.parse([__file__])
    assert cli.parse(["--nnodes=1", __file__])


def test_the_help_names_each_value_and_its_default():
    for action in parser()._actions:
        if action.option_strings and action.nargs != 0:
            assert action.metavar not in (None, "X") and "(default: " in action.help
    assert "--master-port PORT" in parser().format_help()


def test_standalone_takes_a_free_port_and_brackets_are_dropped(monkeypatch):
    monkeypatch.setenv("PET_MASTER_PORT", "29500")
    assert cli.parse(["--master-addr=[::1]", __file__])[0].rendezvous.host == "::1"
    options = cli.parse(["--standalone", "--rdzv-endpoint=a:1", __file__])[0].rendezvous
    assert (options.host, options.port) == (None, 0)


@pytest.mark.parametrize(
    ("flags", "is_set"),
    [
        ([], True),
        (["--master-addr=localhost"], True),
        (["--master-addr=gpu01"], False),
        (["--nnodes=2", "--master-addr=127.0.0.1"], True),
        (["--nnodes=2", "--master-addr=localhost"], False),
        (["--nnodes=2"], False),
    ],
)
def test_gloo_gets_loopback_only_if_no_node_can_be_elsewhere(flags, is_set):
    job, _ = cli.parse([*flags, __file__])
    added = environment.for_job(job, True, {})
    assert ("GLOO_SOCKET_IFNAME" in added) == ("ADJOURN_GLOO_DEFAULT" in added) == is_set
    assert not any(
        "GLOO" in name for name in environment.for_job(job, True, {"GLOO_SOCKET_IFNAME": "ib0"})
    )


def test_a_virtual_local_rank_maps_hips_devices():
    assert environment.own_gpu(1, {}) == {"CUDA_VISIBLE_DEVICES": "1"}
    both = environment.own_gpu(1, {"HIP_VISIBLE_DEVICES": "4,5"})
    assert both == {"HIP_VISIBLE_DEVICES": "5", "CUDA_VISIBLE_DEVICES": "5"}
