"""Work grows in step with the number of rank conditions in a file. Calls are counted, not time."""

import cProfile
import textwrap

import pytest
from test_check_rules import PRELUDE

from adjourn._check import engine
from adjourn._check.inputs.settings import Settings

PIECES = {
    "barriers": "if rank == 0:\n    dist.barrier()\n",
    "rank 0 first": "if rank:\n    dist.barrier()\nif not rank:\n    dist.barrier()\n",
    "functions": "def f{0}(r):\n    if r == 0:\n        dist.barrier()\nf{0}(rank)\n",
    "attributes": "args.me = dist.get_rank()\nif args.me == 0:\n    dist.barrier()\n",
    "destroys": "if rank == 0 and a{0}:\n    dist.destroy_process_group()\ndist.barrier()\n",
    "meshes": "if rank == {0}:\n    dist.init_device_mesh()\n",
    "finally": "try:\n    work()\nfinally:\n    if rank == 0:\n        dist.barrier()\n",
}


def calls(path, source):
    path.write_text(PRELUDE + source)
    with cProfile.Profile() as profile:
        assert engine.check([path], Settings(None, frozenset())).problems == []
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("piece", PIECES)
@pytest.mark.parametrize("head", ["def main():\n", "try:\n    work()\nfinally:\n"])
def test_twice_the_conditions_take_twice_the_calls(tmp_path, head, piece):
    pieces = [textwrap.indent(PIECES[piece].format(index), "    ") for index in range(160)]
    half, whole = (calls(tmp_path / "a.py", head + "".join(each)) for each in (pieces[:80], pieces))
    assert whole < 2.3 * half
