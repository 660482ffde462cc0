"""Where a Trainer goes on: from which checkpoint, and with which samples."""

import json
import random

import pytest

from adjourn._keep import context, transformers_state
from adjourn._keep.transformers_state import whole_checkpoint


@pytest.mark.parametrize("seed", range(200))
def test_the_rest_of_an_epoch_has_each_sample_once(seed, monkeypatch):
    chance = random.Random(seed)
    order = chance.sample(range(count := chance.randint(1, 200)), count)
    ranks, size, used = chance.randint(1, 5), chance.randint(1, 6), chance.randint(0, count)
    accumulation, length = chance.randint(1, 3), -(-count // (ranks * size))
    skipped = used // (ranks * size * accumulation) * accumulation
    of_ranks = []
    for rank in range(ranks):
        monkeypatch.setattr(context, "rank_and_size", lambda rank=rank: (rank, ranks))
        rest = transformers_state._RemainingBatches(range(length), order, [used, skipped])
        of_ranks.append(list(rest))
    seen = []
    for number, batches in enumerate(zip(*of_ranks, strict=True), skipped + 1):
        assert all(batches) and number <= length
        seen += [sample for batch in batches for sample in batch]
        assert rest.samples_after(number) == used + len(seen)
    assert seen == (order[used:] if count - used >= ranks else [])


def test_only_the_newest_checkpoint_is_passed_over_if_it_is_half_written(tmp_path):
    def make(name, text=None):
        (folder := tmp_path / name).mkdir()
        if text is not None:
            (folder / "trainer_state.json").write_text(text)
        return str(folder)

    assert whole_checkpoint(True, str(tmp_path)) == (True, 0, "")  # the trainer has the error
    first = make("checkpoint-2")
    assert whole_checkpoint(first, "") == (None, 0, first)
    whole = make("checkpoint-9", json.dumps({"global_step": 9}))
    make("checkpoint-best-100")
    assert whole_checkpoint(True, str(tmp_path)) == (True, 9, "")
    cut = make("checkpoint-10", '{"global_st')
    assert whole_checkpoint(True, str(tmp_path)) == whole_checkpoint(cut, "") == (whole, 9, cut)
    assert whole_checkpoint(whole, "") == (whole, 9, "")
    assert whole_checkpoint(first, "") == (first, 0, "")
