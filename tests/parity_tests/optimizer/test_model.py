"""Real gradients from a PyTorch model."""

import copy
import itertools
import tracemalloc
from functools import partial

import optax
import pytest
import torch
from torch import nn, optim

import optax_ext
import torch_ref
from parity_tests import compare
from tests.parity_tests.optimizer.faults import labels

ADAM = optax.adam(1e-3)


def network():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 3)
        )


def batches(width=4):
    generator = torch.Generator().manual_seed(0)
    while True:
        yield {"x": torch.randn(8, width, generator=generator), "y": torch.arange(8) % 3}


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def check(make_torch=optim.Adam, tx=ADAM, **options):
    defaults = {"model": network(), "loss": loss, "batches": batches(), "steps": 6}
    return compare(make_torch, tx, **{"horizon": 0, **defaults, **options})


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_match_leaves_the_model_as_it_was(dtype):
    model = network()
    model[0].weight.grad = torch.ones(6, 4)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = check(model=model, dtype=dtype)
    assert report.ok
    assert list(report.errors) == [name for name, _ in model.named_parameters()]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [p.grad is None for p in model.parameters()] == [False, True, True, True, True]
    assert model.training
    assert torch.equal(rng, torch.get_rng_state())


def test_the_model_is_really_trained():
    model, batch, seen = nn.Linear(4, 3).double(), next(batches()), []

    def noted(model, batch):
        seen.append(loss(model, batch).item())
        return loss(model, batch)

    check(partial(optim.SGD, lr=0.5), optax.sgd(0.5), model=model, loss=noted, batches=[batch])
    optimizer, batch["x"] = optim.SGD(model.parameters(), lr=0.5), batch["x"].double()
    assert len(seen) == 6
    for expected in seen:
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        optimizer.step()
        assert value.item() == pytest.approx(expected, rel=1e-12)


def test_large_model_is_diagnosed_by_leaf_name():
    report = check(
        optim.AdamW,
        optax.adamw(1e-3, weight_decay=0.01),
        model=nn.Sequential(nn.Linear(20_000, 3)),
        batches=batches(20_000),
        groups={"*.bias": {"weight_decay": 0.0}},
    )
    assert (report.first_bad_leaf, labels(report)) == ("0.bias", "Weight decay")
    assert "only in '0.bias'" in report.hints[0]


def test_large_model_looks_ahead_at_its_own_sizes_or_smaller():
    tx = optax.adam(optax.piecewise_constant_schedule(1e-3, {3000: 0.5}))
    model = nn.Sequential(nn.Linear(20_000, 3))
    report = check(tx=tx, model=model, batches=batches(20_000), steps=2, horizon=None)
    assert [(finding.kind, finding.step) for finding in report.findings] == [("Schedule", 3001)]
    assert (report.ok, len(report.reached), report.not_reached) == (False, 2, [])


def test_sam_draws_the_same_dropout_on_both_sides():
    sam = partial(torch_ref.SAM, base_optimizer=optim.Adam)
    assert check(sam, optax_ext.sam(ADAM), closure=True)


def test_frozen_tied_and_unused_parameters():
    model = network()
    model[1].bias.requires_grad_(False)
    model[1].register_parameter("tied", model[1].weight)
    model[1].register_parameter("unused", nn.Parameter(torch.ones(2)))
    report = check(optim.AdamW, optax.adamw(1e-3, weight_decay=0.01), model=model)
    assert report.ok
    assert list(report.errors) == ["0.weight", "1.weight", "1.unused", "4.weight", "4.bias"]


def test_batches_that_end():
    assert check(batches=itertools.islice(batches(), 3), steps=None).steps == 3
    with pytest.raises(ValueError, match="batches ran out after 3 of 6 steps"):
        check(batches=itertools.islice(batches(), 3))
    with pytest.raises(ValueError, match="batches ran out after 0"):
        check(batches=[], steps=None)


def test_loss_must_be_a_scalar():
    with pytest.raises(ValueError, match="must return a scalar tensor"):
        check(loss=lambda model, batch: model(batch["x"]))


def test_memory_does_not_grow_with_the_steps():
    """One snapshot is 96 kB, so keeping even one in ten would add 2 MB."""

    def peak(steps):
        options = {"model": nn.Linear(4000, 3), "batches": batches(4000), "steps": steps}
        tracemalloc.start()
        try:
            assert check(partial(optim.SGD, lr=1e-3), optax.sgd(1e-3), **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # Fills the caches.
    assert peak(250) < peak(30) + 300_000
