"""A digest is equal for equal values, and for no others that a resume could give."""

import pytest
import torch

from adjourn._probe import digests


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 3), (4, 100_003)])
def test_one_value_and_the_order_count_and_the_layout_does_not(shape, dtype):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = rows.clone()
    changed[1, 1] += 1
    same = [rows.clone() for _ in range(20)] + [rows.T.contiguous().T, torch.nn.Parameter(rows)]
    assert len({digests.of_tensors([each]) for each in same}) == 1
    assert len({digests.of_tensors([each]) for each in (rows, changed, rows.flip(0))}) == 3


def test_a_checkpoint_is_compared_by_its_tensors_and_top_numbers_alone():
    def saved(**changes):
        values = {"model": {"w": torch.ones(2)}, "best": 0.5, "options": {"resume": False}}
        return digests.of_checkpoint(values | {"random": torch.get_rng_state()} | changes)

    assert saved() == saved(options={"resume": True}, random=torch.ones(3, dtype=torch.uint8))
    assert saved() != saved(best=0.4) and saved() != saved(model={"w": torch.zeros(2)})
