"""Seeing that tensors have changed or are not finite, and which kinds can be kept at all."""

import random

import pytest
import torch

import adjourn
from adjourn._keep import samples
from adjourn._keep.samples import Checksums, Signature

TYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8


def any_tensor(draw, count):
    tensor = torch.rand(2, 3, count, 2).mul(100).to(draw.choice(TYPES))
    forms = tensor, tensor.to(memory_format=torch.channels_last), tensor.mT, tensor[1:]
    return draw.choice(forms)


@pytest.mark.parametrize("seed", range(60))
def test_any_one_changed_value_shows_in_the_signature_or_the_checksums(seed):
    draw = random.Random(seed)
    tensors = {str(n): any_tensor(draw, draw.choice([1, 33, 5001])) for n in range(5)}
    before, checksums = Signature.of([*tensors.values()]), Checksums(tensors)
    assert before.matches(Signature.of([*tensors.values()]))
    assert checksums.unchanged(Checksums(tensors)) == tensors.keys()
    name, victim = draw.choice([*tensors.items()])
    victim.data[tuple(map(draw.randrange, victim.shape))] += 1
    is_seen = not before.matches(Signature.of([*tensors.values()]))
    assert checksums.changed_unseen(Checksums(tensors)) == ([] if is_seen else [name])
    assert checksums.unchanged(Checksums(tensors)) == tensors.keys() - {name}


@pytest.mark.parametrize("seed", range(20))
def test_rows_or_values_that_swap_their_places_show_in_the_checksums(seed):
    draw = random.Random(seed)
    tensors = {"w": (weight := torch.rand(draw.choice([3, 500]), 512))}
    before, view = Checksums(tensors), draw.choice([weight.data, weight.data.view(-1)[::2]])
    first, second = draw.sample(range(len(view)), 2)
    view[[first, second]] = view[[second, first]]
    assert not before.unchanged(Checksums(tensors))


def test_only_what_is_really_not_finite_is_named():
    tensors = {
        "large sum": torch.full([9], 6e4, dtype=torch.float16),
        "lowest loss": torch.tensor(torch.inf),
        "codes": torch.ones(3, dtype=torch.uint8),
        "infinite": torch.tensor([1, torch.inf]),
        "both ways": torch.tensor([torch.inf, -torch.inf]),
        "nan": torch.tensor(torch.nan, dtype=torch.bfloat16),
        "complex": torch.tensor([complex(0, torch.nan)]),
    }
    assert samples.non_finite(tensors) == ["infinite", "both ways", "nan", "complex"]
    assert samples.non_finite(tensors, only_nan=True) == ["nan", "complex"]


class Opaque(torch.Tensor):
    """It wraps a tensor, and does not say so by `__tensor_flatten__`."""

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].inner)


class OwnFormat(torch.optim.SGD):
    def state_dict(self):
        return {"partitions": []}


def train_two_steps(model, optimizer):
    state = adjourn.keep(model=model, optimizer=optimizer, every=1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([1])).sum().backward()
        optimizer.step()
        state.commit()
    return state.step


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("sparse state", "optimizer.state.weight.momentum_buffer is a torch.sparse_coo tensor"),
        ("own format", "optimizer is a OwnFormat, whose state_dict() keep() cannot restore"),
        ("trained", "not kept, and training goes on: model.odd is a Opaque"),
        ("frozen", "a restart leaves model.odd as the script makes it"),
    ],
)
def test_what_cannot_be_restored_is_named_once_and_training_goes_on(kind, words, capfd):
    model = torch.nn.Embedding(3, 2, sparse=kind == "sparse state")
    optimizer = (OwnFormat if kind == "own format" else torch.optim.SGD)(
        [model.weight], lr=0.1, momentum=0.5
    )
    if kind in ("trained", "frozen"):
        model.odd = torch.nn.Parameter(Opaque(torch.ones(5000)), requires_grad=kind == "trained")
    assert train_two_steps(model, optimizer) == 2
    said = capfd.readouterr().err
    assert said.count(words) == 1 and "internal error" not in said, said
