"""Causes that a small model is enough to show, and guesses that must not pass for causes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

from parity_tests import compare_models

from ..ports.small import Does, block, mlp


def one_finding(module, port, **changes):
    """Return what is found if PyTorch has a module after its tanh, and JAX a function."""
    module = module if isinstance(module, nn.Module) else Does(module)
    arguments = mlp(lambda x: port(jnp.tanh(x)), ("c", module), **changes)
    (finding,) = compare_models(**arguments).findings
    return finding


def test_an_omitted_step_is_not_taken_for_a_function_that_changes_nothing():
    """After a tanh, hardtanh gives JAX's result too."""
    assert (
        "without the second term of this sum" in one_finding(lambda x: x + x.max(), jnp.copy).cause
    )
    assert "with nothing in place" in one_finding(lambda x: x.sin() + x.cos(), jnp.copy).cause


def test_a_cause_that_fits_one_draw_of_the_weights_is_not_named():
    """On any one draw, the factor looks like a constant."""
    finding = one_finding(
        lambda x: x * 3, lambda x: x * 3 * jnp.std(x), batches=mlp()["batches"][:1]
    )
    assert finding.cause is None
    assert "times PyTorch's" in finding.evidence


def test_a_factor_that_depends_on_the_batch_is_not_named():
    arguments = mlp()
    right = arguments["jax_loss"]
    arguments["jax_loss"] = lambda p, x: right(p, x) * (1 + (jnp.abs(x).max() > 3))
    arguments["batches"].reverse()
    assert [finding.cause for finding in compare_models(**arguments).findings] == [None]


def test_a_cause_that_only_comes_near_is_not_named():
    finding = one_finding(functional.gelu, lambda x: jax.nn.gelu(x * (1 + 1e-7 * x)))
    assert finding.cause is None


def test_a_rounded_scale_is_placed_though_a_norm_hides_it():
    def then(x, scale):
        x = x * scale
        return x + x / (x * x).mean(-1, keepdims=True) ** 0.5

    finding = one_finding(partial(then, scale=32**0.5), partial(then, scale=5.65625))
    assert (finding.operation, finding.kind) == ("mul", "Scale")
    assert "5.65625 in place of 5.65685" in finding.cause
    assert finding.cause.endswith("That is what rounding 5.65685 to bfloat16 gives.")


@pytest.mark.parametrize(("scale", "is_rounded"), [(5.65625, True), (5.65, False)])
def test_a_measured_factor_is_called_a_rounding_only_if_it_is_one(scale, is_rounded):
    cause = one_finding(lambda x: x * 32**0.5, lambda x: x * np.full(4, scale)).cause
    assert cause.startswith("Scale")
    assert ("rounding 5.65685 to bfloat16" in cause) == is_rounded


CAUSAL = np.tri(5, dtype=bool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (np.triu(CAUSAL, -2), "has no sliding window of 3 positions"),
        (CAUSAL & (np.arange(5) < 4), "hides no padding"),
    ],
)
def test_a_mask_is_said_to_have_a_sliding_window_only_if_it_has(mask, words):
    finding = one_finding(
        lambda x: functional.scaled_dot_product_attention(x, x, x, torch.tensor(mask)),
        lambda x: jax.nn.softmax(x @ x.T / 2, where=CAUSAL) @ x,
    )
    assert finding.kind == "Mask"
    assert words in finding.cause


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        (lambda x: x * np.full(4, -0.74), "times -0.37"),
        (lambda x: 2 * (x + np.full(4, 0.15)), "plus 0.3"),
    ],
)
def test_a_factor_or_an_offset_is_measured(port, cause):
    assert cause in one_finding(lambda x: x * 2, port).cause


def test_a_gate_that_is_exchanged_with_the_other_factor():
    arguments = block(
        lambda m, x: functional.silu(m.a(x)) * m.b(x), lambda m, x: m.a(x) * nnx.silu(m.b(x))
    )
    (finding,) = compare_models(**arguments).findings
    assert "exchanging gate and up" in finding.cause


def test_a_term_that_each_layer_adds_to_the_loss():
    def loss(weight, m, x):
        total = 0.0 * x.sum()
        for layer in (m.a, m.b):
            x = layer(x)
            total = total + weight * (x * x).mean()
        return total + abs(x).mean()

    arguments = block(None, None, torch_loss=partial(loss, 0.01), jax_loss=partial(loss, 0.03))
    (finding,) = compare_models(**arguments).findings
    assert "scaling by 0.03 in place of 0.01" in finding.cause


class Waves(nn.Module):
    def forward(self, x):
        angles = torch.arange(5.0)[:, None] * torch.tensor([0.7, 0.9])
        return torch.cat([angles.cos(), angles.sin()], 1)


class Added(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves = Waves()

    def forward(self, x):
        return x + self.waves(x)


def test_a_value_that_depends_on_no_weight_is_placed_where_it_is_made():
    def port(x):
        angles = jnp.arange(5.0)[:, None] * np.array([0.7, 0.9])
        return x + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)

    finding = one_finding(Added(), port)
    assert (finding.module, finding.operation) == ("c.waves", "cat")
    assert "two halves of axis 1 exchanged" in finding.cause
    assert finding.jax_source.endswith(f":{port.__code__.co_firstlineno + 2}")


class Picks(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("index", torch.tensor([1, 0, 1, 3]))

    def forward(self, x):
        return x[:, self.index]


def test_an_integer_buffer_that_differs_is_named():
    finding = one_finding(Picks(), lambda x: x[:, np.array([1, 0, 2, 3])])
    assert "the buffer c.index" in finding.cause
    assert "only 1 of 4 entries, at 2 along axis 0" in finding.cause


@pytest.mark.parametrize(
    ("mode", "method", "size", "cause"),
    [
        ("bicubic", "cubic", 7, "method='cubic') gives JAX's result. Its cubic coefficient"),
        pytest.param("nearest", "nearest", 7, "'nearest-exact'", marks=pytest.mark.slow),
        pytest.param("bilinear", "linear", 3, "'linear', antialias=True", marks=pytest.mark.slow),
    ],
)
def test_another_kernel_of_a_resize(mode, method, size, cause):
    finding = one_finding(
        lambda x: functional.interpolate(x[None, None], (size, 4), mode=mode)[0, 0],
        lambda x: jax.image.resize(x, (size, 4), method),
    )
    assert cause in finding.cause


@pytest.mark.parametrize(("padding", "start"), [("SAME", 0), ([(2, 1)], 0), ([(0, 3)], 2)])
def test_the_padding_of_a_transposed_convolution(padding, start):
    torch.manual_seed(0)
    port = nnx.ConvTranspose(2, 3, 3, 2, padding=padding, transpose_kernel=True, rngs=nnx.Rngs(0))
    (finding,) = compare_models(
        nn.ConvTranspose1d(2, 3, 3, 2, padding=1, output_padding=1),
        port,
        [np.random.default_rng(0).normal(size=(2, 2, 5))],
        torch_loss=lambda net, x: net(x).sin().mean(),
        jax_loss=lambda net, x: jnp.sin(net(x.mT)).mean(),
    ).findings
    assert f"with {start} rows cut from the start of the result in place of 1" in finding.cause


def regression(torch_loss, jax_loss):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 3))
    x[2] = 0  # A padded row.
    return compare_models(
        nn.Linear(3, 1, bias=False),
        {"kernel": np.ones((3, 1), "float32")},
        [(x, rng.normal(size=6))],
        torch_loss=lambda net, batch: torch_loss(net(batch[0]), batch[1]),
        jax_loss=lambda p, batch: jax_loss(batch[0] @ p["kernel"], batch[1]),
    )


def test_a_broadcast_on_either_side():
    (finding,) = regression(
        lambda out, y: functional.mse_loss(out[:, 0], y), lambda out, y: ((out - y) ** 2).mean()
    ).findings
    assert "with the arguments broadcast to (6, 6)" in finding.cause
    (finding,) = regression(
        lambda out, y: ((out - y) ** 2).mean(), lambda out, y: ((out[:, 0] - y) ** 2).mean()
    ).findings
    assert "without broadcasting (6, 1) and (6,)" in finding.cause


@pytest.mark.parametrize(
    ("stage", "function"),
    [
        ("backward", lambda x: jnp.linalg.norm(x, axis=-1)),
        ("forward", lambda x: jnp.sqrt(x) ** 2),
    ],
)
def test_a_nan_is_named_with_its_line(stage, function):
    report = regression(lambda out, _: out.norm(dim=-1).mean(), lambda out, _: function(out).mean())
    (finding,) = report.findings
    assert (finding.stage, finding.kind) == (stage, "NaN")
    assert "NaN" in finding.cause
    assert finding.jax_source.endswith(f"test_causes.py:{function.__code__.co_firstlineno}")


@pytest.mark.parametrize(
    ("port", "relation"),
    [
        (lambda x: jnp.sin(x)[:, ::-1], "reversed along axis 1"),
        (lambda x: jnp.roll(jnp.sin(x), 1, 1), "rolled by 1 along axis 1"),
        (lambda x: jnp.sin(x.at[-1].multiply(3)), "only 4 of 20 entries, at 4 along axis 0"),
        (lambda x: jnp.sin(x) * x.std(1, keepdims=True), "is the same all along axis 1"),
    ],
)
def test_an_unknown_cause_comes_with_a_relation(port, relation):
    finding = one_finding(torch.sin, port)
    assert finding.cause is None
    assert relation in finding.evidence


def test_an_unknown_cause_comes_with_each_sides_operations():
    def port(x):
        y = jnp.cos(x)
        return y * jnp.exp(y)

    report = compare_models(
        **mlp(lambda x: port(jnp.tanh(x)), ("c", Does(lambda x: x.sinh() ** 3)))
    )
    (finding,) = report.findings
    line = port.__code__.co_firstlineno
    assert [x.rpartition(".py:")[2] for x in finding.torch_operations] == [f"{line + 5}: sinh, pow"]
    in_jax = [x.rpartition(".py:")[2] for x in finding.jax_operations]
    assert in_jax == [f"{line + 1}: cos", f"{line + 2}: exp, mul"]
    assert all(x in str(report) for x in finding.torch_operations + finding.jax_operations)


def test_hooks_that_a_model_adds_in_its_first_run_are_added_once():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Identity()

        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.is_hooked = bool(self.inner.register_forward_hook(lambda _, __, y: 2 * y))
            return self.inner(x)

    assert compare_models(**mlp(lambda x: 2 * jnp.tanh(x), ("c", Hooked()))).ok
