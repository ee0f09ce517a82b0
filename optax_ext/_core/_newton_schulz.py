"""What both Muons share: the iteration that brings singular values near 1, and the step's size."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ._leaves import rounded
from ._options import choice
from ._scalars import Scalar

_Coefficients = Sequence[Sequence[Scalar]]
_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def rate_adjustment(name: str) -> Callable[[int, int], float]:
    """The option `adjust_lr_fn`, as a function of a matrix's numbers of outputs and inputs."""
    return _ADJUSTMENTS[choice("adjust_lr_fn", name, _ADJUSTMENTS)]


def newton_schulz(x: jax.Array, coefficients: _Coefficients, steps: int) -> jax.Array:
    """X ← (aI + bA + cA²)X, where A is the smaller Gram matrix of X. The last (a, b, c) repeats.

    Where X is long, three steps at a time are taken on A alone, which saves products. Each one
    magnifies the rounding of A, so float32 bears no more than that, and bfloat16 none.
    """
    product, is_tall = partial(jnp.matmul, precision="highest"), x.shape[0] > x.shape[1]
    span = 3 if max(x.shape) >= 2 * min(x.shape) else 1
    identity = jnp.eye(min(x.shape), dtype=x.dtype)
    rows = [coefficients[min(k, len(coefficients) - 1)] for k in range(steps)]
    for first in range(0, steps, span):
        gram = product(x.T, x) if is_tall else product(x, x.T)
        factors: list[jax.Array] = []
        for a, b, c in rows[first : first + span]:
            if factors:  # All these matrices are symmetric, and commute.
                gram = product(factors[-1], product(factors[-1], gram))
            factors.append(a * identity + (b * gram + c * product(gram, gram)))
        factor = reduce(product, factors)
        x = product(x, factor) if is_tall else product(factor, x)
    return x


def newton_schulz_in_bfloat16(
    matrix: jax.Array, coefficients: _Coefficients, steps: int | jax.Array
) -> jax.Array:
    """`newton_schulz`, rounded wherever PyTorch stores a matrix. Coefficients and sums are not."""
    is_tall, wide = matrix.shape[0] > matrix.shape[1], matrix.dtype

    def iterate(x: jax.Array, held: DTypeLike) -> jax.Array:
        product = partial(jnp.matmul, preferred_element_type=wide)

        def stored(y: jax.Array) -> jax.Array:
            return rounded(y, jnp.bfloat16).astype(held)

        def once(k: jax.Array, y: jax.Array) -> jax.Array:
            a, b, c = coefficients[0]
            if len(coefficients) > 1:
                a, b, c = jnp.array(coefficients, wide)[jnp.minimum(k, len(coefficients) - 1)]
            gram = stored(product(y.T, y) if is_tall else product(y, y.T))
            z = stored(b * gram.astype(wide) + c * product(gram, gram))
            return stored(a * y.astype(wide) + (product(y, z) if is_tall else product(z, y)))

        return lax.fori_loop(0, steps, once, stored(x)).astype(wide)

    # For speed, the rounded values are held in the dtype that the device multiplies faster.
    narrow = jnp.bfloat16 if wide == jnp.float32 else wide
    return lax.platform_dependent(
        matrix, cpu=partial(iterate, held=wide), default=partial(iterate, held=narrow)
    )
