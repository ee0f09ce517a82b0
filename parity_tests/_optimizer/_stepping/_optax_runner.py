"""Drive the Optax side."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _optax_ext_common import some
from optax_ext._core import Pack

from .._compiling import quick_options
from ._devices import jax_device
from ._precision import coarsest, jaxpr_dtypes, rounded
from ._runner import GradientAt, Runner


def _widen_counter(leaf: Any) -> Any:
    is_counter = getattr(leaf, "dtype", None) == jnp.int32 and leaf.ndim == 0
    return np.int64(leaf) if is_counter else leaf


def _strongly_typed(leaf: Any) -> Any:
    """A step turns weak types into strong ones, so the second step would compile again."""
    return np.asarray(leaf) if jax.typeof(leaf).weak_type else leaf


class OptaxRunner(Runner):
    """An Optax transformation under jit. It compiles once, however often it is reset."""

    params: np.ndarray

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.jax_device = jax_device(self.device)
        self._tx = self.lifting.in_optax(self.sides.tx) if self.lifting else self.sides.tx
        is_small = self.jax_device.platform == "cpu" and self.layout.sizes.sum() < 100_000
        options = quick_options() if is_small else None
        self._jit_update = jax.jit(self._update, compiler_options=options)
        self._start, self._first_state = np.empty(0), None
        self._widens_counters = self.dtype == "float64"
        self._argument_shapes: Any = None
        self._callback_error: BaseException | None = None

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        """It runs on this runner's device, with x64 on only for float64 weights."""
        x64 = self.dtype == "float64"
        with jax.enable_x64(x64), jax.default_device(self.jax_device), super()._users_code():
            yield

    def _array(self, vector: np.ndarray) -> np.ndarray:
        return rounded(vector, self.dtype).astype(jnp.dtype(self.dtype))

    def _join(self, leaves: Mapping[str, Any]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(leaves[name]) for name in self.layout.names])

    def _init(self) -> Any:
        try:
            return self._tx.init(jax.device_put(self.layout.split(self.params)))
        except Exception as error:
            error.add_note(
                f"The checker called tx.init on a flat dict of leaves ({some(self.layout.names)}). "
                "If tx has masks or groups for another tree, name its leaves with leaves= or "
                "model=. For a nested tree, give tx and both models to compare_models."
            )
            raise

    def reset(self, start: np.ndarray) -> None:
        self.move_to(start)
        if not np.array_equal(start, self._start):  # Most probes start where the last one did.
            with self._users_code():
                self._start, self._first_state = start, self._init()
        self.state = jax.tree.map(_strongly_typed, self._first_state)

    def _grad_fn(self, params: Mapping[str, Any], *_: Any) -> dict[str, Any]:
        """Fetch a gradient from the host, as bytes: the callback's thread may have x64 off."""
        dtype = jnp.dtype(self.dtype)

        def on_host(raw: Any) -> np.ndarray:
            weights = np.asarray(raw).view(dtype).astype(np.float64)
            try:
                return self._array(self._gradient_at(weights)).view(np.uint8)
            except BaseException as error:  # JAX would only log it, so `step` raises it.
                self._callback_error = error
                return np.asarray(raw)

        raw = self._join(params).astype(dtype).view(jnp.uint8)
        result = jax.pure_callback(on_host, jax.ShapeDtypeStruct(raw.shape, raw.dtype), raw)
        return self.layout.split(result.view(dtype))

    def _update(self, vector: jax.Array, state: Any, grads: Any) -> tuple[jax.Array, Any]:
        sides, params = self.sides, self.layout.split(vector)
        grads = grads if sides.optax_hook else self.layout.split(grads)
        extra = {**sides.update_args, **({"grad_fn": self._grad_fn} if sides.closure else {})}
        updates, state = self._tx.update(grads, state, params, **extra)
        return self._join(optax.apply_updates(params, updates)), state

    def _hooked(self, hook: Any, step: int, grads: np.ndarray) -> tuple[Any, Any]:
        leaves, params = jax.device_put((self.layout.split(grads), self.layout.split(self.params)))
        result = hook(step - 1, leaves, self.state, params)
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(f"optax_hook must return (grads, state), got {type(result)}")
        return result

    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> None:
        self._gradient_at = gradient_at
        grads, state = self._array(gradient), self.state
        with self._users_code():
            if hook := self.sides.optax_hook:
                grads, state = self._hooked(hook, step, grads)
            if step == 1 and self._widens_counters:
                # JAX divides an int32 in float32 even under x64, which would round every schedule.
                try:
                    return self._apply(jax.tree.map(_widen_counter, state), grads)
                except TypeError:  # The transformation insists on int32.
                    self._widens_counters = False
            return self._apply(state, grads)

    def _apply(self, state: Any, grads: Any) -> None:
        arguments = self.params, state, grads
        params, self.state = self._jit_update(*arguments)
        self._argument_shapes = self._argument_shapes or jax.eval_shape(lambda x: x, arguments)
        self.params = np.asarray(params)
        if error := self._callback_error:
            self._callback_error = None
            raise error

    def values(self) -> np.ndarray:
        return self.params.astype(np.float64)

    def move_to(self, weights: np.ndarray) -> None:
        self.params = self._array(weights)

    @functools.cached_property
    def precision(self) -> str:
        """The coarsest dtype of any array in a step. It is known once a step has been taken."""
        with self._users_code():
            jaxpr = self._jit_update.trace(*self._argument_shapes).jaxpr
        return coarsest([self.dtype, *jaxpr_dtypes(jaxpr, self._scalar_shapes())])

    def state_dtype(self) -> str:
        """Return the coarsest dtype among the state's arrays, scalars aside."""
        scalars = self._scalar_shapes()
        return coarsest(str(x.dtype) for x in jax.tree.leaves(self.state) if x.shape not in scalars)

    def _scalar_shapes(self) -> set[tuple[int, ...]]:
        """Return (), and the shapes into which `pack=True` has stacked scalars.

        Those may be placeholders, which are float32 whatever the optimizer computes in.
        """
        nodes = jax.tree.leaves(self.state, lambda node: isinstance(node, Pack))
        return {(), *(x.rows.shape for x in nodes if isinstance(x, Pack) and x.rows.ndim == 1)}
