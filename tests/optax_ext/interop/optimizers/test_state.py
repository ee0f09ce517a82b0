"""Groups, step counts, dtypes and memory: what is carried, and what is refused."""

import functools
import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import prodigyopt
import pytest
import torch
from torch import nn, optim

import optax_ext
import torch_ref
from optax_ext import interop, torch_optim
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import native, trained
from tests.optax_ext.interop.network import snapshot, uses_layout, weights

factored = partial(torch_ref.AdafactorBigVision, lr=0.01, min_dim_size_to_factor=2)


def there_and_back(make, trial=False, **options):
    objects, back = trained(make, **options), trained(make, **options | dict(steps=0, seed=1))
    run = interop.to_optax(*objects, like=small.like(*objects[0].weight.shape[::-1]), trial=trial)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx, trial=trial)
    assert snapshot(*back) == snapshot(*objects)
    return run, objects


@pytest.mark.parametrize(
    ("make", "outputs", "needed"),
    [
        (factored, 3, False),
        (factored, 5, False),
        (partial(factored, legacy=True), 5, True),
        (partial(factored, legacy=True, min_dim_size_to_factor=16), 5, False),
        (partial(torch_ref.Prodigy, slice_p=2, betas=(0.0, 0.99), d0=1e-3), 1, False),
        (partial(torch_ref.AdamWScale, compound=True), 3, False),
        (optim.SGD, 3, False),
    ],
)
def test_the_layout_is_changed_only_where_needed(x64, make, outputs, needed):
    run, objects = there_and_back(make, trial=needed, outputs=outputs)
    assert uses_layout(run.opt_state) == needed
    assert small.drift(run, *objects, None, range(4, 10)) < 1e-9


@pytest.mark.parametrize("caution", [False, True])
def test_a_packed_projection_is_one_leaf_to_an_optimizer_that_looks_at_whole_leaves(x64, caution):
    model = nn.ModuleDict({"qk": small.linear(3, 4)})
    optimizer = torch_ref.AdafactorBigVision(model.parameters(), 0.1, caution=caution)
    small.train(model, optimizer, None, range(4))
    like = {"q": small.like(3, 2), "k": small.like(3, 2)}
    run = interop.to_optax(model, optimizer, like=like, rename={"qk": ("q", "k")})
    assert uses_layout(run.opt_state) == caution
    small.train(model, optimizer, None, range(4, 14))
    params, _ = small.go_on(run, range(4, 14))
    np.testing.assert_allclose(params["k"]["kernel"].T, weights(model)["qk.weight"][2:], 1e-12)


@pytest.mark.parametrize(
    ("make", "dtype", "stored"),
    [
        (optim.AdamW, torch.bfloat16, "bfloat16"),
        (partial(optim.AdamW, fused=True), torch.float32, "float32"),
        (partial(optim.SGD, momentum=0.9), torch.float16, "float16"),
        (torch_ref.Lion, torch.bfloat16, "float32"),
        (factored, torch.float32, "bfloat16"),
    ],
)
def test_narrow_dtypes_are_carried_bit_for_bit(make, dtype, stored):
    run, _ = there_and_back(make, dtype=dtype)
    assert f"torch.{run.params['kernel'].dtype}" == str(dtype)
    assert run.opt_state.mu["kernel"].dtype == stored
    assert jax.eval_shape(run.tx.init, run.params).mu["kernel"].dtype == stored


def test_every_bfloat16_value_survives():
    def model():
        return nn.Linear(256, 256, bias=False, dtype=torch.bfloat16)

    source, target = model(), model()
    bits = torch.arange(-(2**15), 2**15).to(torch.int16).reshape(256, 256)
    source.weight.data = bits.view(torch.bfloat16)
    like = small.shapes(kernel=(256, 256))
    run = interop.to_optax(source, optim.SGD(source.parameters()), like=like)
    np.testing.assert_array_equal(np.asarray(run.params["kernel"]).view(np.int16), bits.T)
    interop.to_torch(run.params, run.opt_state, target, optim.SGD(target.parameters()), tx=run.tx)
    assert torch.equal(target.weight.view(torch.int16), bits)


def test_mixed_dtypes_in_one_group_keep_their_own_state():
    def make(seed):
        model = nn.Sequential(
            *(small.linear(dtype=d, seed=seed) for d in (torch.bfloat16, torch.float32))
        )
        return model, optim.Adam(model.parameters())

    objects, back = make(0), make(1)
    small.train(*objects, None, range(2))
    run = interop.to_optax(*objects)
    interop.to_torch(*small.go_on(run, range(2)), *back, tx=run.tx)
    assert [s["exp_avg"].dtype for s in back[1].state.values()] == [
        p.dtype for p in back[0].parameters()
    ]


def test_float64_without_x64_is_refused():
    objects = trained(optim.Adam)
    text = small.refusal(lambda: interop.to_optax(*objects), *objects)
    assert "weight, bias: float64 would be cut to float32" in text
    objects = trained(partial(factored, momentum_dtype="float64"), dtype=torch.float32)
    assert "exp_avg of bias: float64" in small.refusal(lambda: interop.to_optax(*objects))


def test_prodigy_in_float32_still_knows_that_d_is_d0():
    early, back = (trained(torch_ref.Prodigy, steps=n, dtype=torch.float32) for n in (1, 9))
    run = interop.to_optax(*early, trial=False)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx, trial=False)
    assert back[1].param_groups[0]["d"] == early[1].param_groups[0]["d"] == 1e-6


def test_no_memory_is_shared_or_kept():
    model, optimizer = trained(optim.Adam, inputs=64, outputs=64, dtype=torch.float32)
    run = interop.to_optax(model, optimizer)
    arrays = run.params, run.opt_state
    values = jax.tree.map(np.array, arrays)
    for _ in range(2):
        small.train(model, optimizer, None, range(2))
        assert jax.tree.all(jax.tree.map(np.array_equal, arrays, values))
        interop.to_torch(*arrays, model, optimizer, tx=run.tx, trial=False)

    model, optimizer = trained(optim.Adafactor, dtype=torch.float32)
    run, weight = interop.to_optax(model, optimizer, like=small.like()), weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None
    assert uses_layout(run.opt_state)


def late_bias(make, own_group):
    """The bias has had no gradient yet."""
    model = small.linear()
    optimizer = make(
        [{"params": [p]} for p in model.parameters()] if own_group else model.parameters()
    )
    model.bias.requires_grad_(False)
    small.train(model, optimizer, None, range(4))
    model.bias.requires_grad_(True)
    return model, optimizer


@pytest.mark.parametrize(
    ("make", "own_group"),
    [
        (optim.Adam, True),
        (optim.Adam, False),
        (partial(optim.SGD, momentum=0.9, dampening=0.5), False),
        (partial(optim.SGD, momentum=0.9, dampening=0.5), True),
        (optim.RMSprop, False),
        (torch_ref.Lion, False),
        (partial(torch_ref.Prodigy, d0=1e-3), False),
        (partial(torch_ref.XAdam, lr=0.01, t_total=20), False),
    ],
)
def test_a_parameter_without_state_starts_from_nothing(x64, make, own_group):
    objects = late_bias(make, own_group)
    assert (
        small.drift(interop.to_optax(*objects, trial=own_group), *objects, None, range(4, 10))
        < 1e-9
    )


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (torch_ref.AdamWScale, "different step counts (bias at 0; weight at 4)"),
        (partial(torch_ref.XAdam, lr=0.01, with_radam=True), "RAdam at step counts [0, 4]"),
    ],
)
def test_different_step_counts_are_refused_where_they_matter(x64, make, problem):
    objects = late_bias(make, own_group=False)
    assert problem in small.refusal(lambda: interop.to_optax(*objects), *objects)


class Renamed(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.1)


class Overriding(optim.AdamW):
    @functools.wraps(optim.AdamW.step)
    def step(self, closure=None):
        return super().step(closure)


def test_a_subclass_that_only_sets_options_is_its_parent(x64):
    assert "adamw(0.1)" in str(interop.to_optax(*trained(Renamed)))


@pytest.mark.parametrize(
    ("make", "second", "problem"),
    [
        (Overriding, {}, "Overriding overrides step, so it cannot be taken for torch.optim.AdamW"),
        (optim.Rprop, {}, "Rprop has no Optax equivalent"),
        (partial(torch_ref.SAM, base_optimizer=optim.Rprop), {}, "Rprop has no Optax equivalent"),
        (partial(torch_ref.SAM, base_optimizer=optim.SGD), {"rho": 1.0}, "same in every group"),
        (torch_ref.Prodigy, {"eps": 1e-3}, "they differ in eps"),
        (partial(torch_ref.Prodigy, fsdp_in_use=True), {}, "only a shard"),
        (prodigyopt.Prodigy, {"lr": 0.0, "weight_decay": 0.1}, "prodigyopt still moves it"),
        (partial(torch_ref.XAdam, lr=0.1, rank=0), {"rank": 1}, "its state on rank 1"),
        (optim.Adam, {"eps": -1.0}, "group1: eps must be in"),
    ],
)
def test_refused_optimizers(x64, make, second, problem):
    objects = trained(make, steps=0, second=second)
    assert problem in small.refusal(lambda: interop.to_optax(*objects), *objects)


def test_damaged_state_and_strange_parameters_are_listed_together(x64):
    model, optimizer = trained(optim.Adam)
    optimizer.state[model.weight]["exp_avg"] = torch.zeros(9, dtype=torch.float64)
    optimizer.state[model.bias]["slow"] = torch.zeros(3)
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(2))]})
    model.twin = nn.Parameter(model.bias.data)
    model.wave = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
    text = small.refusal(lambda: interop.to_optax(model, optimizer), model, optimizer)
    for problem in (
        "exp_avg of weight must have shape (3, 3), got (9,)",
        "the state of bias has slow",
        "parameter 0 of group 2, of shape (2,), is not one of the model's",
        "bias and twin share memory",
        "wave is torch.complex64",
    ):
        assert problem in text


def test_sam_in_the_middle_of_a_step_is_refused(x64):
    model, optimizer = trained(partial(torch_ref.SAM, base_optimizer=optim.SGD), steps=0)
    optimizer.first_step()
    assert "finish the step" in small.refusal(lambda: interop.to_optax(model, optimizer))


def test_xadam_groups_still_take_grad_scale(x64):
    model, optimizer = trained(
        partial(torch_ref.XAdam, lr=0.1, max_grad_norm=0.05), second={"lr": 0.2}
    )
    run = interop.to_optax(model, optimizer)
    optimizer.step = partial(optimizer.step, grad_scale=4.0, lr_scale=0.5)
    small.train(model, optimizer, None, range(6))
    params, _ = small.go_on(run, range(6), grad_scale=4.0, lr_scale=0.5)
    np.testing.assert_allclose(params["bias"], weights(model)["bias"], 1e-12)


@pytest.mark.parametrize(
    ("make", "rtol"),
    [
        (partial(torch_ref.Sophia, rho=10.0), 1e-12),
        (partial(torch_ref.SophiaG, bs=20000), 1e-12),
        (torch_ref.AdamWScale, 0.01),  # The next step's factor stands in for the last one's.
        (partial(torch_ref.Prodigy, d0=1e-3, d_coef=1e-3), 1e-12),
    ],
)
def test_diagnostics_are_those_of_a_run_that_was_always_in_optax(x64, make, rtol):
    model = small.linear(8, 8)
    optimizer = make(model.parameters())
    if hasattr(optimizer, "update_hessian"):
        for scale in (1.0, float("nan")):
            for p in model.parameters():
                p.grad = scale * p.detach()
            optimizer.update_hessian()
    early = interop.to_optax(model, optimizer, like=small.like(8, 8), trial=False)
    before = snapshot(model, optimizer)
    interop.to_torch(early.params, early.opt_state, model, optimizer, tx=early.tx, trial=False)
    assert snapshot(model, optimizer) == before

    wanted = optax_ext.diagnostics(small.go_on(early, range(4))[1])
    small.train(model, optimizer, None, range(4))
    found = optax_ext.diagnostics(
        interop.to_optax(model, optimizer, like=small.like(8, 8), trial=False).opt_state
    )
    assert all(0 < x <= 1 for x in wanted.values())
    assert wanted.get("sophia_unclipped") != 1
    assert jax.tree.map(float, found) == pytest.approx(jax.tree.map(float, wanted), rel=rtol)


def transposed(tree):
    return jax.tree.map(jnp.transpose, tree)


@pytest.mark.parametrize(
    ("tx", "make"),
    [
        (optax.chain(optax.clip(9.0), optax.adamw(1e-3, weight_decay=0.01)), optim.AdamW),
        (optax_ext.in_layout(torch_optim.adafactor(), transposed), optim.Adafactor),
    ],
)
def test_a_run_that_began_in_flax_goes_on_in_pytorch(x64, tx, make):
    (run, params, state), objects = native(tx), trained(make, steps=0)
    interop.to_torch(params, state, *objects, tx=run.tx)
    run = interop.Run(params=params, tx=run.tx, opt_state=state, buffers={}, step=4)
    assert small.drift(run, *objects, None, range(4, 10)) < 1e-9


@pytest.mark.parametrize(
    ("tx", "make", "problem"),
    [
        (optax_ext.lion(), optim.Adam, "does not hold the state of adam"),
        (optax_ext.sophia_g(), torch_ref.Sophia, "does not hold the state of sophia"),
        (torch_optim.adam(amsgrad=True), optim.Adam, "no place for nu_max of weight"),
        (torch_optim.adam(), partial(optim.Adam, amsgrad=True), "max_exp_avg_sq of bias is not in"),
        (optax.chain(torch_optim.adam(), optax.ema(0.9)), optim.Adam, "no place for 1.ema.bias"),
        (torch_optim.adafactor(), optim.Adafactor, "depends on the layout of weight"),
        (optax_ext.adamw_scale(), torch_ref.AdamWScale, "each group has its own norm"),
        (
            optax.masked(torch_optim.adam(), {"kernel": True, "bias": False}),
            optim.Adam,
            "bias must have one state in opt_state, got 0",
        ),
        (torch_optim.adam(), lambda groups: optim.Adam(groups[:1]), "has state for bias"),
    ],
)
def test_to_torch_checks_everything_before_it_writes(x64, tx, make, problem):
    (run, params, state), objects = native(tx, steps=0), trained(make)
    assert problem in small.refusal(
        lambda: interop.to_torch(params, state, *objects, tx=run.tx), *objects
    )


def test_to_torch_does_not_round_or_read_donated_arrays(x64):
    run, params, state = native(torch_optim.adam())
    objects = trained(optim.Adam, dtype=torch.float32)
    text = small.refusal(lambda: interop.to_torch(params, state, *objects, tx=run.tx), *objects)
    assert "weight is torch.float32, which would round the float64 kernel" in text
    assert "exp_avg of bias is torch.float32" in text

    objects = trained(optim.Adam)
    state.nu["bias"].delete()
    text = small.refusal(lambda: interop.to_torch(params, state, *objects, tx=run.tx), *objects)
    assert "nu.bias in opt_state has been deleted" in text
