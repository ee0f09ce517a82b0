"""What both Muons share: the iteration that brings singular values near 1, and the step's size."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ._leaves import rounded
from ._options import choice
from ._scalars import Scalar

_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def rate_adjustment(name: str) -> Callable[[int, int], float]:
    """The option `adjust_lr_fn`, as a function of a matrix's numbers of outputs and inputs."""
    return _ADJUSTMENTS[choice("adjust_lr_fn", name, _ADJUSTMENTS)]


def newton_schulz(
    matrix: jax.Array,
    coefficients: Sequence[Sequence[Scalar]],
    steps: int | jax.Array,
    dtype: DTypeLike,
) -> jax.Array:
    """X ← aX + (bA + cA²)X, where A is the smaller Gram matrix of X. The last (a, b, c) repeats.

    X, A and the polynomial are rounded to `dtype`, where PyTorch stores them. The coefficients and
    the sums are not.
    """
    tall = matrix.shape[0] > matrix.shape[1]
    x = rounded(matrix.T if tall else matrix, dtype)

    def iterate(x: jax.Array, held: DTypeLike) -> jax.Array:
        def stored(y: jax.Array) -> jax.Array:
            return rounded(y, dtype).astype(held)

        precision = "highest" if held == x.dtype else None
        product = partial(jnp.matmul, precision=precision, preferred_element_type=x.dtype)

        def once(k: jax.Array, y: jax.Array) -> jax.Array:
            a, b, c = coefficients[0]
            if len(coefficients) > 1:
                a, b, c = jnp.array(coefficients, x.dtype).at[k].get(mode="clip")
            gram = stored(product(y, y.T))
            polynomial = stored(b * gram.astype(x.dtype) + c * product(gram, gram))
            return stored(a * y.astype(x.dtype) + product(polynomial, y))

        return lax.fori_loop(0, steps, once, x.astype(held)).astype(x.dtype)

    if x.dtype == jnp.float32 and x.dtype != dtype:
        # For speed, the rounded values are held in the dtype that the device multiplies faster.
        x = lax.platform_dependent(
            x, cpu=partial(iterate, held=x.dtype), default=partial(iterate, held=dtype)
        )
    else:
        x = iterate(x, x.dtype)
    return x.T if tall else x
