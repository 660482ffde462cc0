"""A slice of the differential test, and checks of its generator and its comparison."""

import ast
import importlib
import os
import sys
import tempfile

import pytest
from harness import ROOT

CHAOS = ROOT / "chaos"
RUNNER = sys.executable, CHAOS / "differential.py"

# Programs that are not healthy, or that look for adjourn and then act differently.
RIGGED = """
import differential, programs
sources = [
    "say('the same')",
    "sys.exit(3 * guarded)",
    "say(guarded and rank == 1)",
    "open(f'made-{rank}', 'w').write(str(guarded))",
    "guarded and open(os.environ['TMPDIR'] + '/left', 'w')",
    "guarded and sys.stderr.write('adjourn: a notice\\\\n')",
    "sys.exit(1)",
    "import subprocess; subprocess.Popen(['sleep', '600'])",
]
head = programs.HEAD + "guarded = 'adjourn' in sys.modules\\n"
differential.generate = lambda seed, _: programs.Program(2, ("rigged",), head + sources[seed])
sys.exit(differential.main())
"""


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.syspath_prepend(CHAOS)
    return importlib.import_module("programs")


@pytest.fixture
def env():
    """The test's own folder has too long a path for the sockets that programs make."""
    path = os.pathsep.join(filter(None, [str(CHAOS), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield {"PYTHONPATH": path, "TMPDIR": folder}


@pytest.mark.slow
def test_a_slice_runs_alike_with_and_without_adjourn(run, env):
    """These seeds have most of the parts, and no rank that imports torch a second time."""
    job = run.start(*RUNNER, "--first=128", "--count=16", "--jobs=16", env=env)
    job.ends(0, seconds=300).says("16 clean")


@pytest.mark.slow
def test_imports_with_effects_run_alike_beside_standbys(run, env, programs):
    flags = "--count=6", "--jobs=2", "--only", *programs.IMPORTS
    run.start(*RUNNER, *flags, env=env).ends(0, seconds=400).says("6 clean")


def test_the_first_seeds_are_plain_torch_and_have_every_part(programs):
    generated = [programs.generate(seed) for seed in range(500)]
    assert generated == [programs.generate(seed) for seed in range(500)]
    assert {part for each in generated for part in each.parts} == set(programs.PARTS)
    assert {each.ranks for each in generated} == {2, 3}
    for each in generated:
        ast.parse(each.source)
        assert "adjourn" not in each.source


def test_a_seed_gives_the_same_program_in_another_process(run, programs):
    job = run.start(*RUNNER, "--show=7", env={"PYTHONHASHSEED": "random"}).ends(0)
    assert job.output == programs.generate(7).source


def test_each_kind_of_difference_is_noticed(run, env):
    script = run.write(RIGGED, prelude="import sys\n")
    run.start(sys.executable, script, "--count=8", env=env).ends(1).says(
        "1 clean, 5 differ [1, 2, 3, 4, 5], 2 fail without adjourn [6, 7]",
        "status: + 3",
        "output of rank 1: + True",
        "files: + work/made-0, 4 bytes",
        "files: + tmp/left",
        "stderr: adjourn: a notice",
        "survivors: ['",
    )


@pytest.mark.slow
def test_a_run_that_does_not_end_is_stopped(run, env):
    flags = "--count=1", "--only=slow-rank", "--timeout=1"
    job = run.start(*RUNNER, *flags, env=env)
    job.ends(1).says("not finished in 1 s", "0 clean")
