"""`adjourn run` takes torchrun's command lines."""

import pytest

from adjourn._cli import run as cli
from adjourn._cli.flags import parser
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
        (["--event-log-handler=console"], "--event-log-handler"),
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
    arguments = ("--restart", "--ref", "--stop")
    assert cli.parse([__file__, *arguments])[0].program.arguments == arguments
