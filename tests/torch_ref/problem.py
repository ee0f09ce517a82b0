"""Every optimizer of torch_ref, and a small problem to run them on."""

import math
from functools import cache, partial

import torch

import torch_ref
from benchmarks.optimizer_table import TABLE, in_train_mode


class Builder(partial):
    """Builds an optimizer that is ready to step."""

    def __call__(self, *args, **options):
        return in_train_mode(super().__call__(*args, **options))

    def with_options(self, **options):
        return Builder(self.func, **self.keywords | options)


# Each builds an optimizer from parameters.
OPTIMIZERS = {
    **{
        name: Builder(row.torch_class, **row.torch_options)
        for name, row in TABLE.items()
        if not row.is_twin
    },
    "adamw_scale_compound": Builder(torch_ref.AdamWScale, lr=0.5, compound=True),
    "sam": Builder(torch_ref.SAM, base_optimizer=torch_ref.AdamWScale, lr=0.1, rho=0.5),
    "sam_sophia_g": Builder(
        torch_ref.SAM, base_optimizer=torch_ref.SophiaG, lr=0.02, adaptive=True, bs=500
    ),
}
ON_BOTH_PATHS = OPTIMIZERS | {
    f"{name}_foreach": make.with_options(foreach=True) for name, make in OPTIMIZERS.items()
}
SHAPES = ((5, 4), (3, 6), (7,), ())


def variant(name, **options):
    return OPTIMIZERS[name].with_options(**options)


VARIANTS = OPTIMIZERS | {
    "lion_ascent": variant("lion", maximize=True),
    "sophia_ascent": variant("sophia", maximize=True),
    "sophia_g_ascent": variant("sophia_g", maximize=True),
    "adamw_scale_ascent": variant("adamw_scale", maximize=True, amsgrad=False),
    "prodigy_coupled": variant("prodigy", decouple=False, betas=(0.0, 0.9), slice_p=1),
    "prodigy_careful": variant(
        "prodigy", beta3=0.9, use_bias_correction=True, safeguard_warmup=True, growth_rate=1.1
    ),
    "xadam_admax": variant("xadam", opt_type="admax", max_grad_norm=-1),
    "xadam_radam": variant("xadam", with_radam=True, b2=0.9),
    "adafactor_cautious": variant(
        "adafactor_bv", momentum_dtype="float64", caution=True, clipping_threshold=0.5
    ),
    "adafactor_legacy": variant(
        "adafactor_bv",
        legacy=True,
        clipping_threshold=0.5,
        momentum=None,
        unscaled_wd=True,
        weight_decay=0.01,
    ),
}
LEAVES = (*SHAPES, *SHAPES, (3, 1, 4, 5))


def pattern(shape, seed):
    """Multiples of 1/16 in [-1, 1]: exact in every dtype, and free of any random generator."""
    return torch.tensor(_entries(math.prod(shape), seed), dtype=torch.float64).reshape(shape)


@cache
def _entries(size, seed):
    return [((i * i * 3 + i * 7 + seed * 11 + 5) % 31 - 15) / 16 for i in range(size)]


def make_params(dtype=torch.float64, shapes=SHAPES):
    return [torch.nn.Parameter(pattern(shape, i).to(dtype)) for i, shape in enumerate(shapes)]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def bowl(param, step):
    return param.detach() - pattern(param.shape, step % 3 + 9).to(param.dtype)


def train(optimizer, steps, gradient=bowl):
    """Take the steps numbered `steps`, refreshing the Hessian if there is one."""
    for step in steps:

        def backward(step=step):
            for param in params_of(optimizer):
                param.grad = gradient(param, step)

        backward()
        if hasattr(optimizer, "update_hessian") and step % 2 == 0:
            optimizer.update_hessian()
        optimizer.step(closure=backward)
    return [param.detach().clone() for param in params_of(optimizer)]


def moving(optimizer):
    """The optimizer, once its next call would move the weights. SOAP's first does not."""
    if isinstance(optimizer, torch_ref.SOAP):
        train(optimizer, [1])
        optimizer.zero_grad()
    return optimizer


def assert_equal(actual, expected):
    """Bit for bit, dtypes included, through any nesting of dicts and lists."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_equal(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_equal(left, right)
    elif isinstance(expected, torch.Tensor):
        if not (actual.dtype == expected.dtype and torch.equal(actual, expected)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)  # It says what differs.
    else:
        assert actual == expected


def assert_same_path(actual, expected, start, tolerance=1e-9):
    """Each leaf agrees to `tolerance` of the distance that it travelled, which is not zero."""
    for ours, theirs, origin in zip(actual, expected, start, strict=True):
        distance = (theirs - origin).detach().norm()
        assert distance > 0
        assert (ours - theirs).detach().norm() <= tolerance * distance
