"""Layers that are stacked for `scan`, and several optimizers for one model."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn, optim
from torch.optim import lr_scheduler

import optax_ext
import torch_ref
from optax_ext import interop
from optax_ext._per_layer import PerLayerState
from tests.optax_ext.interop import scanned, small
from tests.optax_ext.interop.network import error, snapshot, weights
from tests.optax_ext.interop.scanned import STACK
from tests.optax_ext.interop.setups import SETUPS

pytestmark = pytest.mark.usefixtures("x64")
PER_TENSOR = [
    name for name in SETUPS if any(x in name for x in ("adafactor", "soap", ".muon", "cautious"))
]
QUICK = ("torch_optim.adamw", "torch_optim.adafactor")


def everything(model, optimizers, schedulers):
    return [snapshot(model, *pair) for pair in zip(optimizers, schedulers, strict=True)]


def there_and_back(make, *, axis=0, bound=1e-9, trial=False):
    """30 steps in PyTorch and 30 more in both. `make` gives optimizers and schedulers as lists."""
    model, other = scanned.TorchNet(), scanned.TorchNet(seed=1)
    stayed, back = (model, *make(model)), (other, *make(other))
    scanned.train_torch(*stayed, range(30))
    before, start = everything(*stayed), weights(model)
    common = dict(stack={"layers": axis}, steps_per_epoch=1, trial=trial)

    like = scanned.abstract(axis)[1]
    run = interop.to_optax(model, stayed[1], scheduler=stayed[2], like=like, **common)
    assert everything(*stayed) == before
    interop.to_torch(run.params, run.opt_state, *back[:2], scheduler=back[2], tx=run.tx, **common)
    for optimizer in (x for x in stayed[1] if isinstance(x, torch_ref.Prodigy)):
        # The state of a group at rate 0 is blank, and the next step makes it again.
        for param in (p for x in optimizer.param_groups if not x["lr"] for p in x["params"]):
            assert optimizer.state.pop(param)["step"] == 0
    assert everything(*back) == everything(*stayed)

    scanned.train_torch(*stayed, range(30, 60))
    hessian = hasattr(stayed[1][0], "update_hessian")
    params, _ = scanned.train_flax(run, range(30, 60), axis=axis, hessian=hessian)
    found = error(scanned.as_weights(params, axis), weights(model), start)
    print(f"{found:.0e}")
    assert found <= bound
    return run


def from_setup(name):
    setup = SETUPS[name]

    def make(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        second = (
            [matrices.pop()]
            if setup.matrices_only
            else [p for p in model.parameters() if p.ndim < 2]
        )
        optimizer = setup.optimizer_for(
            [{"params": matrices}, {"params": second, **setup.move.second_group}]
        )
        return [optimizer], [setup.scheduler(optimizer)]

    return make


@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SETUPS],
)
def test_every_optimizer_goes_on_in_stacked_layers_and_comes_back(name):
    setup = SETUPS[name]
    run = there_and_back(from_setup(name), bound=setup.bound)
    is_apart = name in PER_TENSOR or setup.move.options.get("slice_p", 1) > 1
    assert isinstance(run.opt_state, PerLayerState) == is_apart == ("layer by layer" in str(run))


def by_depth(model):
    """The first layer is frozen, and each later one has a rate of its own."""
    model.layers[0].requires_grad_(False)
    parts = [*model.layers[1:], model.head]
    groups = [{"params": x.parameters(), "lr": 0.01 * n} for n, x in enumerate(parts, 1)]
    return [optim.AdamW(groups, 0.01)], [None]


def muon_and_adamw(model):
    hidden = [p for p in model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if not any(p is x for x in hidden)]
    muon, adamw = optim.Muon(hidden, 0.01), optim.AdamW(rest, 0.01)
    return [muon, adamw], [lr_scheduler.StepLR(muon, 20), lr_scheduler.CosineAnnealingLR(adamw, 80)]


def two_adams(model):
    first, second = (
        optim.Adam(model.layers[0].parameters()),
        optim.Adam(model.head.parameters(), 0.02),
    )
    return [first, second], [None, lr_scheduler.ExponentialLR(second, 0.98)]


def prodigy_and_xadam(model):
    prodigy = torch_ref.Prodigy(model.layers.parameters(), d_coef=0.5)
    return [prodigy, torch_ref.XAdam(model.head.parameters(), 0.01)], [None, None]


@pytest.mark.parametrize(
    ("make", "axis", "bound"),
    [
        (by_depth, 1, 1e-9),
        (muon_and_adamw, 0, SETUPS["torch_optim.muon"].bound),
        (two_adams, -1, 1e-9),
        (prodigy_and_xadam, 0, 1e-9),
    ],
)
@pytest.mark.slow
def test_layers_may_be_trained_differently_and_by_several_optimizers(make, axis, bound):
    there_and_back(make, axis=axis, bound=bound, trial=True)


def test_only_the_leaves_that_need_it_are_taken_apart():
    model = scanned.TorchNet()
    optimizers, schedulers = muon_and_adamw(model)
    scanned.train_torch(model, optimizers, schedulers, range(2))  # AdamW's count serves Muon too.
    like = scanned.abstract()[1]
    run = interop.to_optax(model, optimizers, scheduler=schedulers[::-1], like=like, stack=STACK)
    muon, adamw = run.opt_state.inner_state.inner_states.values()
    assert {x.shape for x in jax.tree.leaves(muon)} == {(), (5, 3), (3, 5)}
    assert {x.shape for x in jax.tree.leaves(adamw)} == {(), (3, 3), (3, 5), (3, 2)}
    rows = [" ".join(line.split()) for line in str(run).splitlines()]
    assert (
        "layers.*.up.weight (5, 3) layers.up.kernel (3, 3, 5) transpose (1, 0), stacked on axis 0 "
        "optimizer0.group0"
    ) in rows
    assert "optimizer0.group0: muon(step_lr(" in rows[-2]


@pytest.mark.slow
def test_nnx_optimizer_takes_a_state_whose_layers_are_apart():
    model, net = scanned.TorchNet(), scanned.FlaxNet(nnx.Rngs(0), 0)
    optimizer = optim.Adafactor(model.parameters())
    scanned.train_torch(model, [optimizer], [], range(2))
    run = interop.to_optax(model, optimizer, like=nnx.state(net), stack=STACK, trial=False)
    nnx.update(net, run.params)
    opt, start = nnx.Optimizer(net, run.tx, wrt=nnx.Param), weights(model)
    nnx.update(opt.opt_state, nnx.state(run.opt_state))
    nnx.jit(lambda opt, net, g: opt.update(net, g))(
        opt, net, scanned.gradient(0, run.params, *scanned.batch(2))
    )
    scanned.train_torch(model, [optimizer], [], [2])
    assert error(scanned.as_weights(nnx.state(net)), weights(model), start) < 1e-9
    interop.to_torch(
        nnx.state(net), opt.opt_state, model, optimizer, stack=STACK, trial=False, tx=run.tx
    )
    assert optimizer.state[model.layers[2].up.weight]["step"] == 3


@pytest.mark.slow
def test_a_run_that_was_stacked_from_the_start_needs_per_layer():
    model, twin = scanned.TorchNet(), scanned.TorchNet(seed=1)
    start, options = weights(model), dict(min_dim_size_to_factor=2, momentum=None)
    theirs, back = (
        torch_ref.AdafactorBigVision(x.parameters(), 0.01, **options) for x in (model, twin)
    )
    run = interop.to_optax(model, like=scanned.abstract()[1], stack=STACK)
    scanned.train_torch(model, [theirs], [], range(10))

    def trained(tx):
        return scanned.train_flax(
            dataclasses.replace(run, tx=tx, opt_state=tx.init(run.params)), range(10)
        )

    tx = optax_ext.adafactor_bv(0.01, **options)
    params, state = trained(tx)
    assert error(scanned.as_weights(params), weights(model), start) > 0.1
    text = small.refusal(
        lambda: interop.to_torch(params, state, twin, back, stack=STACK, tx=run.tx), twin, back
    )
    assert "ran on all the layers of layers.up.kernel at once; see optax_ext.per_layer" in text

    params, state = trained(tx := optax_ext.per_layer(tx, STACK))
    assert error(scanned.as_weights(params), weights(model), start) < 1e-9
    interop.to_torch(params, state, twin, back, stack=STACK, tx=tx)
    for each, optimizer in ((model, theirs), (twin, back)):
        scanned.train_torch(each, [optimizer], [], range(10, 13))
    assert error(weights(twin), weights(model), start) < 1e-9


def test_a_layer_that_has_had_no_gradient_keeps_its_first_state():
    model = nn.ModuleDict({"layers": nn.ModuleList(small.linear(seed=n) for n in range(2))})
    optimizer = torch_ref.Prodigy(model.parameters())
    small.train(model.layers[1], optimizer, None, range(2))
    like = small.shapes(layers=dict(kernel=(2, 3, 3), bias=(2, 3)))
    run = interop.to_optax(model, optimizer, like=like, stack=STACK)
    wanted = [model.layers[0].bias.detach(), optimizer.state[model.layers[1].bias]["p0"]]
    np.testing.assert_array_equal(run.opt_state.p0["layers"]["bias"], np.stack(wanted))


@pytest.mark.slow
def test_packed_attention_and_statistics_are_stacked_too():
    def make():
        parts = lambda: dict(attend=nn.MultiheadAttention(4, 2), norm=nn.BatchNorm1d(4))  # noqa: E731
        model = nn.ModuleDict(
            {"blocks": nn.Sequential(*(nn.ModuleDict(parts()) for _ in range(3)))}
        )
        for x in model.state_dict().values():
            x.copy_(torch.rand(x.shape))
        return model, optim.Adam(model.parameters())

    def block(rngs):
        attend = nnx.MultiHeadAttention(2, 4, rngs=rngs)
        return nnx.Dict(attend=attend, norm=nnx.BatchNorm(4, rngs=rngs))

    net = nnx.eval_shape(lambda: nnx.Dict(scan=nnx.vmap(block)(nnx.Rngs(0).split(3))))
    like, buffers = nnx.state(net, nnx.Param, nnx.BatchStat)
    (model, optimizer), back = make(), make()
    small.train(model, optimizer, None, range(2))
    names = dict(stack={"blocks": 0}, rename={"blocks": "scan"})
    run = interop.to_optax(model, optimizer, like=like, buffers=buffers, **names)
    packed = model.blocks[2].attend.in_proj_weight.detach()
    np.testing.assert_array_equal(
        run.params["scan"]["attend"]["key"]["kernel"][2], packed[4:8].T.reshape(4, 2, 2)
    )
    np.testing.assert_array_equal(
        run.buffers["scan"]["norm"]["var"][1], model.blocks[1].norm.running_var
    )
    interop.to_torch(run.params, run.opt_state, *back, buffers=run.buffers, tx=run.tx, **names)
    assert snapshot(*back) == snapshot(model, optimizer)


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["by_layer", "within"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("optimizer", [optim.Adam, optim.Adafactor])
@pytest.mark.slow
def test_stacked_leaves_may_be_sharded(spec, kind, optimizer):
    def make(seed):
        model = nn.ModuleDict(
            {"layers": nn.ModuleList(small.linear(4, 4, seed=seed + n) for n in range(2))}
        )
        return model, optimizer(model.parameters())

    stayed, back = make(0), make(5)
    small.train(*stayed, None, range(2))
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), spec)
    like = small.shapes(layers=dict(kernel=(2, 4, 4), bias=(2, 4)))
    like = jax.tree.map(lambda x: x.update(sharding=sharding), like)
    run = interop.to_optax(*stayed, like=like, stack=STACK, trial=False)
    assert run.params["layers"]["kernel"].sharding == sharding
    start = weights(stayed[0])
    small.train(*stayed, None, range(2, 4))
    interop.to_torch(*small.go_on(run, range(2, 4)), *back, stack=STACK, trial=False, tx=run.tx)
    assert error(weights(back[0]), weights(stayed[0]), start) < 1e-9


def uneven(model):
    model.layers[1].up = nn.Linear(3, 5, bias=False, dtype=torch.float64)


def shared(model):
    model.layers[2].down = model.layers[1].down


@pytest.mark.parametrize(
    ("change", "stack", "problem"),
    [
        (None, None, "If the layers are stacked for scan, pass stack={'layers': 0}"),
        (None, {"blocks": 0}, "stack has 'blocks', which names no ModuleList"),
        (None, {"layers": 2}, "layers has 3 layers for axis 2, but layers.up.kernel is (3, 3, 5)"),
        (lambda m: m.layers.pop(2), STACK, "layers has 2 layers for axis 0"),
        (uneven, STACK, "the leaf layers.up.bias matches no tensor of its own in layer 1"),
        (shared, STACK, "the leaf layers.down.kernel matches no tensor of its own in layer"),
        (lambda m: m.layers[0].up.float(), STACK, "the layers of layers.up.bias need one dtype"),
    ],
)
def test_a_stack_that_does_not_fit_is_refused(change, stack, problem):
    model = scanned.TorchNet()
    if change:
        change(model)
    text = small.refusal(lambda: interop.to_optax(model, like=scanned.abstract()[1], stack=stack))
    assert problem in text
    assert not stack or "blocks" in stack or "layers.1.ln1" not in text  # One layer speaks for all.


def test_sophia_cannot_treat_the_layers_of_a_leaf_differently():
    model = scanned.TorchNet()
    optimizer = torch_ref.SophiaG(model.layers[1].parameters())
    move = lambda: interop.to_optax(model, optimizer, like=scanned.abstract()[1], stack=STACK)  # noqa: E731
    assert "which SophiaG cannot have" in small.refusal(move)
