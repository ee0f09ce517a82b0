"""What is particular to the twins of torch.optim. The contract suite runs them as well."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from optax_ext import torch_optim
from tests.optax_ext.problem import assert_same_path, make_params, run, step, types

BAD = [
    ("sgd", (), dict(momentum=-0.1), r"momentum must be in \[0, inf\), got -0.1"),
    ("sgd", (), dict(dampening=1.5), "dampening must be .*1.5"),
    ("sgd", (), dict(nesterov=True), "nesterov needs .*momentum=None"),
    ("sgd", (), dict(nesterov=True, momentum=0), "nesterov needs .*momentum=0"),
    ("sgd", (), dict(nesterov=True, momentum=0.9, dampening=0.1), "nesterov .*dampening=0.1"),
    ("adam", (), dict(b1=1.0), "b1 must be .*1.0"),
    ("adamw", (), dict(amsgrad="no"), "amsgrad must be True or False"),
    ("adamax", (), dict(b2=(0.9, 0.999)), "b2 must be a number"),
    ("nadam", (), dict(momentum_decay=-1), "momentum_decay must be .*-1"),
    ("radam", (), dict(decoupled_weight_decay=None), "decoupled_weight_decay must be"),
    ("rmsprop", (), dict(alpha=1.1), "alpha must be .*1.1"),
    ("adagrad", (), dict(initial_accumulator_value=-1), "initial_accumulator_value must be"),
    ("adadelta", (), dict(rho=2), "rho must be .*2"),
    ("adafactor", (), dict(beta2_decay=0.8), "beta2_decay must be .*0.8"),
    ("adafactor", (), dict(d=0.5), "d must be .*0.5"),
    ("muon", (), dict(ns_steps=100), "ns_steps must be .*100"),
    ("muon", (), dict(ns_steps=2.5), "ns_steps must be an integer"),
    ("muon", (), dict(ns_coefficients=(1, 2)), "ns_coefficients must be three"),
    ("muon", (), dict(adjust_lr_fn="rms"), "adjust_lr_fn must be one of original, match_rms_adamw"),
    ("clip_grad_norm", (-1,), {}, "max_norm must be .*-1"),
    ("clip_grad_norm", (1,), dict(norm_type=0), "norm_type must be .*0"),
    ("clip_grad_norm", (1,), dict(norm_type="fro"), "norm_type must be .*fro"),
    ("clip_grad_value", (math.nan,), {}, "clip_value must be .*nan"),
    ("step_lr", (-1, 5), {}, "learning_rate must be .*-1"),
    ("step_lr", (1, 0), {}, "step_size must be at least 1, got 0"),
    ("step_lr", (1, 2**31), {}, "step_size must be at most 2147483647"),
    ("multi_step_lr", (1, 5), {}, "milestones must be a list"),
    ("multi_step_lr", (1, [2.5]), {}, "milestones must be an integer"),
    ("exponential_lr", (1, math.nan), {}, "gamma must be .*nan"),
    ("constant_lr", (1,), dict(factor=2), "factor must be .*2"),
    ("linear_lr", (1,), dict(start_factor=0), "start_factor must be .*0"),
    ("linear_lr", (1,), dict(total_iters=-1), "total_iters must be at least 0"),
    ("polynomial_lr", (1,), dict(power=-1), "power must be .*-1"),
    ("cosine_annealing_lr", (1, 0), {}, "T_max must be at least 1"),
    ("cosine_annealing_warm_restarts", (1, 5), dict(T_mult=1.5), "T_mult must be an integer"),
    ("cyclic_lr", (0, 1), dict(step_size_up=0), "step_size_up must be .*0"),
    ("cyclic_lr", (0, 1), dict(mode="sine"), "mode must be one of .*sine"),
    ("cyclic_lr", (0, 1), dict(scale_fn=0.5), "scale_fn must be a function"),
    ("cyclic_momentum", (), dict(scale_mode="epoch"), "scale_mode must be one of .*epoch"),
    ("one_cycle_lr", (1, 10), dict(pct_start=30), "pct_start must be .*30"),
    ("one_cycle_lr", (1, 10), dict(div_factor=0), "div_factor must be .*0"),
    ("one_cycle_momentum", (10,), dict(anneal_strategy="cosine"), "one of cos, linear"),
    ("sequential_lr", ([0.1], []), {}, "schedulers must be a list of schedules"),
    ("sequential_lr", ([abs, abs], []), {}, "one fewer than the 2 schedulers"),
    ("sequential_lr", ([abs] * 3, [5, 2]), {}, r"milestones must be in order.*\[5, 2\]"),
]


@pytest.mark.parametrize(("name", "arguments", "options", "message"), BAD)
def test_bad_input(name, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(torch_optim, name)(*arguments, **options)


def test_muon_names_a_leaf_that_is_no_matrix():
    with pytest.raises(ValueError, match=r"\['bias'\] has shape \(3,\).*optax.partition"):
        torch_optim.muon().init({"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", dict(momentum=0, dampening=0.5)),
        ("sgd", dict(momentum=0.9, nesterov=True, weight_decay=1)),
        ("rmsprop", dict(momentum=torch_optim.cyclic_momentum(step_size_up=2), centered=True)),
        ("nadam", dict(b1=torch_optim.one_cycle_momentum(10), weight_decay=0.1)),
        ("adagrad", dict(initial_accumulator_value=1, lr_decay=0.5)),
        ("adadelta", dict(rho=0)),
        ("adafactor", dict(eps1=0.5, d=2)),
        ("muon", dict(ns_steps=2)),
        ("clip_grad_norm", dict(max_norm=1, norm_type=math.inf)),
        ("clip_grad_norm", dict(max_norm=1, norm_type=3)),
    ],
)
def test_numbers_can_be_injected(name, options, x64):
    factory, params = getattr(torch_optim, name), {"thin": make_params()["thin"]}
    tx = optax.inject_hyperparams(factory)(**options)
    with jax.numpy_dtype_promotion("strict"):
        end, state = run(tx, params)
    assert types(state.inner_state) == types(tx.init(params).inner_state)
    assert_same_path(end, run(factory(**options), params)[0], params)


@pytest.mark.parametrize(("name", "key"), [("sgd", "momentum"), ("radam", "b1"), ("adam", "b1")])
def test_a_schedule_for_the_momentum_changes_no_state_type(name, key, x64):
    factory, params = getattr(torch_optim, name), make_params(jnp.bfloat16)
    tx = factory(**{key: torch_optim.one_cycle_momentum(10)})
    with jax.numpy_dtype_promotion("strict"):
        _, state = jax.eval_shape(partial(step, tx), params, tx.init(params))
    assert types(state) == types(factory(**{key: 0.9}).init(params))


@pytest.mark.parametrize("norm_type", [3.0, math.inf])
def test_other_norms_under_shard_map(norm_type, x64):
    def clip(grads, **options):
        return torch_optim.clip_grad_norm(1.0, norm_type=norm_type, **options).update(grads, ())[0]

    mesh, specs = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), {"thin": P(), "wide": P("x")}
    sharded = jax.shard_map(
        partial(clip, axis_name="x"), mesh=mesh, in_specs=(specs,), out_specs=specs
    )
    grads = make_params()
    assert_same_path(jax.jit(sharded)(grads), jax.jit(clip)(grads), grads)


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_leaves_sharded_along_both_explicit_axes(name, x64):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)
    tx, params = getattr(torch_optim, name)(0.05), make_params()["thin"].T
    with jax.set_mesh(mesh):
        end, _ = run(tx, jax.device_put(params, NamedSharding(mesh, P("x", "y"))))
    assert end.sharding.spec == P("x", "y")
    assert_same_path(end, run(tx, params)[0], params)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", dict(momentum=0.9, nesterov=True, weight_decay=0.1)),
        ("sgd", dict(momentum=torch_optim.one_cycle_momentum(10), weight_decay=0.1)),
        ("adamw", dict(amsgrad=True)),
        ("nadam", {}),
        ("rmsprop", dict(momentum=0.9, centered=True)),
        ("adadelta", {}),
    ],
)
@pytest.mark.real_compiler
def test_a_donated_step_needs_no_full_size_temporary(name, options):
    tx, leaf = getattr(torch_optim, name)(**options), jax.ShapeDtypeStruct((256, 512), "float32")
    advance = jax.jit(partial(step, tx), donate_argnums=(0, 1))
    compiled = advance.lower(leaf, jax.eval_shape(tx.init, leaf), leaf).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < leaf.size / 2
    assert not re.search(r"\[256,512\]\S* copy\(", compiled.as_text())


def test_a_schedule_takes_any_kind_of_count_and_a_traced_rate():
    def rate_at(rate, count):
        parts = [torch_optim.multi_step_lr(rate, [1]), torch_optim.one_cycle_lr(rate, 10)]
        return torch_optim.sequential_lr(parts, [3])(count)

    for count in (5, np.int64(5), jnp.int32(5), 5.0):
        assert rate_at(2.0, count) == pytest.approx(2.0)
    assert jax.jit(rate_at)(2.0, 1) == pytest.approx(0.2)
