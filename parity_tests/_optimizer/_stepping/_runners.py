"""Drive one optimizer in each framework, with flat float64 NumPy vectors going in and out."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from optax_ext._packing import Pack
from optax_ext._wording import some

from .._compiling import quick_options
from .._problem import Arrays, FlatLayout, Gradients
from ._eight_bit import float32_error, has_eight_bits, is_torchaos, too_small_to_quantize
from ._precision import TorchDtypes, coarsest, jaxpr_dtypes
from ._torch_objects import optimizers_and_schedulers, step_scheduler

GradientAt = Callable[[np.ndarray], np.ndarray]
_MAX_PROBE_WEIGHTS = 30_000


@dataclass(frozen=True)
class Sides:
    """How to build and step both sides. The fields are the arguments of `compare`."""

    make_torch: Callable[[Any], Any]
    tx: Any
    groups: Mapping[str, Mapping[str, Any]] | None = None
    named: bool = False
    closure: bool = False
    torch_hook: Callable[..., Any] | None = None
    optax_hook: Callable[..., Any] | None = None
    step_args: Mapping[str, Any] = field(default_factory=dict)
    update_args: Mapping[str, Any] = field(default_factory=dict)

    def init(self, params: Mapping[str, Any]) -> Any:
        """Call `tx.init`. An error says what it was given, since the user never made that tree."""
        try:
            return self.tx.init(params)
        except Exception as error:
            names = some(list(params))
            error.add_note(
                f"The checker called tx.init on a flat dict of leaves ({names}). If tx has masks "
                "or groups for another tree, name its leaves with leaves= or model=. For a nested "
                "tree, give tx and both models to compare_models."
            )
            raise


def rounded(vector: np.ndarray, dtype: str) -> np.ndarray:
    """Round to `dtype` by way of float32, so that both frameworks get the very same numbers."""
    if dtype == "float64":
        return vector
    with np.errstate(over="ignore"):
        return vector.astype(np.float32).astype(jnp.dtype(dtype)).astype(np.float64)


def _grouped(params: dict[str, Any], groups: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """Put each leaf in the group of the first pattern that it matches; the rest come first."""
    rest, matched = dict(params), []
    for pattern, options in groups.items():
        names = [name for name in rest if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"groups: {pattern!r} matches none of the leaves {list(rest)}")
        matched.append({**options, "params": [rest.pop(name) for name in names]})
    return [{"params": list(rest.values())}, *matched] if rest else matched


class TorchRunner:
    """PyTorch optimizers, their schedulers and their parameters.

    `precision` is the coarsest dtype of any array in the first step that it took.
    """

    def __init__(self, sides: Sides, layout: FlatLayout, dtype: str, device: str = "cpu") -> None:
        self.sides, self.layout, self.dtype, self.device = sides, layout, dtype, device
        self.precision, self._has_stepped = dtype, False

    def reset(self, start: np.ndarray) -> None:
        """Begin a new run at `start`."""
        params = {name: torch.nn.Parameter(leaf) for name, leaf in self._tensors(start).items()}
        self.params = params
        if self.sides.named:
            made = self.sides.make_torch(dict(params))
        elif self.sides.groups:
            made = self.sides.make_torch(_grouped(params, self.sides.groups))
        else:
            made = self.sides.make_torch(list(params.values()))
        self.optimizers, self.schedulers = optimizers_and_schedulers(made)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def float32_error(self) -> float:
        """The share of a step that is lost by computing in float32 for any weights, or else 0."""
        return float32_error(self.optimizers)

    def _tensors(self, vector: np.ndarray) -> dict[str, torch.Tensor]:
        """Split the vector on the device, since a GPU is waited for after every transfer."""
        dtype = getattr(torch, self.dtype)
        whole = torch.tensor(rounded(vector, self.dtype), dtype=dtype, device=self.device)
        leaves: Mapping[str, Any] = self.layout.split(whole)
        return {name: leaf.clone() for name, leaf in leaves.items()}

    def _set_gradient(self, gradient: np.ndarray) -> None:
        for name, leaf in self._tensors(gradient).items():
            self.params[name].grad = leaf

    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> None:
        """Take step number `step`, counted from 0. A closure evaluates `gradient_at`."""
        sides = self.sides
        self._set_gradient(gradient)
        if sides.torch_hook:
            sides.torch_hook(step, self.optimizers[0])
        self.rate = max(float(group.get("lr") or 0) for group in self.groups)
        closure = [lambda: self._set_gradient(gradient_at(self.values()))] if sides.closure else []
        dtypes = TorchDtypes()
        # torchao would compile its step for each shape and dtype, which takes minutes in all.
        is_eager = any(map(is_torchaos, self.optimizers))
        with (
            torch.compiler.set_stance("force_eager") if is_eager else contextlib.nullcontext(),
            contextlib.nullcontext() if self._has_stepped else dtypes,
        ):
            for optimizer in self.optimizers:
                optimizer.step(*closure, **sides.step_args)
        self.precision, self._has_stepped = coarsest([self.precision, *dtypes.seen]), True
        self.step_schedulers(step + 1)

    def step_schedulers(self, done: int) -> None:
        """Step every scheduler, after `done` steps of the optimizers."""
        for scheduler in self.schedulers:
            step_scheduler(scheduler, done, self.sides.update_args)

    def values(self) -> np.ndarray:
        """Return a copy of the parameters."""
        with torch.no_grad():
            return torch.cat([p.reshape(-1) for p in self.params.values()]).cpu().double().numpy()

    def move_to(self, values: np.ndarray) -> None:
        """Overwrite the parameters and keep the optimizer's state."""
        with torch.no_grad():
            for name, leaf in self._tensors(values).items():
                self.params[name].copy_(leaf)

    def state_dtype(self) -> str:
        """Return the coarsest dtype among the state's arrays, scalars aside."""
        return coarsest(
            str(leaf.dtype).removeprefix("torch.")
            for optimizer in self.optimizers
            for entry in getattr(optimizer, "base_optimizer", optimizer).state.values()
            for leaf in jax.tree.leaves(entry)
            if torch.is_tensor(leaf) and leaf.ndim
        )


def _in_own_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method of OptaxRunner on its device, with x64 on only if it is a float64 run."""

    @functools.wraps(method)
    def wrapper(self: "OptaxRunner", *args: Any) -> Any:
        with jax.enable_x64(self.dtype == "float64"), jax.default_device(self.device):
            return method(self, *args)

    return wrapper


def _widen_counter(leaf: Any) -> Any:
    is_counter = getattr(leaf, "dtype", None) == jnp.int32 and leaf.ndim == 0
    return np.int64(leaf) if is_counter else leaf


class OptaxRunner:
    """An Optax transformation under jit. It compiles once, however often it is reset."""

    params: np.ndarray

    def __init__(self, sides: Sides, layout: FlatLayout, dtype: str, device: Any = None) -> None:
        self.sides, self.layout, self.dtype = sides, layout, dtype
        self.device = device or jax.devices("cpu")[0]
        is_small = self.device.platform == "cpu" and layout.sizes.sum() < 100_000
        jit = functools.partial(jax.jit, compiler_options=quick_options() if is_small else None)
        self._init = jit(lambda vector: sides.init(layout.split(vector)))
        self._advance = jit(self._update)
        self._wide_counters = dtype == "float64"
        self._signature: Any = None
        self._raised: BaseException | None = None

    def _array(self, vector: np.ndarray) -> np.ndarray:
        return rounded(vector, self.dtype).astype(jnp.dtype(self.dtype))

    def _join(self, leaves: Mapping[str, Any]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(leaves[name]) for name in self.layout.names])

    @_in_own_precision
    def reset(self, start: np.ndarray) -> None:
        """Begin a new run at `start`."""
        self.move_to(start)
        # Strong types, as after a step, or the second step would compile again.
        self.state = jax.tree.map(
            lambda leaf: np.asarray(leaf) if jax.typeof(leaf).weak_type else leaf,
            self._init(self.params),
        )

    def _grad_fn(self, params: Mapping[str, Any], *_: Any) -> dict[str, Any]:
        """Fetch a gradient from the host, as bytes: the callback's thread may have x64 off."""
        dtype = jnp.dtype(self.dtype)

        def on_host(raw: Any) -> np.ndarray:
            point = np.asarray(raw).view(dtype).astype(np.float64)
            try:
                return self._array(self._gradient_at(point)).view(np.uint8)
            except BaseException as error:  # JAX would log it, and hide even an interrupt.
                self._raised = error
                return np.asarray(raw)

        raw = self._join(params).astype(dtype).view(jnp.uint8)
        result = jax.pure_callback(on_host, jax.ShapeDtypeStruct(raw.shape, raw.dtype), raw)
        return self.layout.split(result.view(dtype))

    def _update(self, vector: jax.Array, state: Any, grads: Any) -> tuple[jax.Array, Any]:
        sides, params = self.sides, self.layout.split(vector)
        grads = grads if sides.optax_hook else self.layout.split(grads)
        extra = {**sides.update_args, **({"grad_fn": self._grad_fn} if sides.closure else {})}
        updates, state = sides.tx.update(grads, state, params, **extra)
        return self._join(optax.apply_updates(params, updates)), state

    @_in_own_precision
    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> None:
        """Take step number `step`, counted from 0. `grad_fn` evaluates `gradient_at`."""
        self._gradient_at = gradient_at
        grads, state = self._array(gradient), self.state
        if hook := self.sides.optax_hook:
            leaves = jax.device_put((self.layout.split(grads), self.layout.split(self.params)))
            result = hook(step, leaves[0], state, leaves[1])
            if type(result) is not tuple or len(result) != 2:
                raise TypeError(f"optax_hook must return (grads, state), got {type(result)}")
            grads, state = result
        if step == 0 and self._wide_counters:
            # JAX divides an int32 in float32 even under x64, which would round every schedule.
            try:
                return self._take(jax.tree.map(_widen_counter, state), grads)
            except TypeError:  # The transformation insists on int32.
                self._wide_counters = False
        return self._take(state, grads)

    def _take(self, state: Any, grads: Any) -> None:
        arguments = self.params, state, grads
        params, self.state = self._advance(*arguments)
        self._signature = self._signature or jax.eval_shape(lambda x: x, arguments)
        self.params = np.asarray(params)
        if error := self._raised:
            self._raised = None
            raise error

    @functools.cached_property
    @_in_own_precision
    def precision(self) -> str:
        """The coarsest dtype of any array in a step. It is known once a step has been taken."""
        program = self._advance.trace(*self._signature).jaxpr
        return coarsest([self.dtype, *jaxpr_dtypes(program, self._packs_of_scalars())])

    def values(self) -> np.ndarray:
        """Return a copy of the parameters."""
        return self.params.astype(np.float64)

    def move_to(self, values: np.ndarray) -> None:
        """Overwrite the parameters and keep the optimizer's state."""
        self.params = self._array(values)

    def state_dtype(self) -> str:
        """Return the coarsest dtype among the state's arrays, scalars aside."""
        scalars = {(), *self._packs_of_scalars()}
        return coarsest(str(x.dtype) for x in jax.tree.leaves(self.state) if x.shape not in scalars)

    def _packs_of_scalars(self) -> set[tuple[int, ...]]:
        """Return their shapes. They stack placeholders, which are float32 in a run of any dtype."""
        nodes = jax.tree.leaves(self.state, lambda node: isinstance(node, Pack))
        return {x.rows.shape for x in nodes if isinstance(x, Pack) and x.rows.ndim == 1}


def resized(
    torch: TorchRunner,
    optax: OptaxRunner,
    shapes: Mapping[str, tuple[int, ...]],
    sides: Sides | None = None,
) -> tuple[TorchRunner, OptaxRunner]:
    """Return float64 runners like these, for leaves of other shapes."""
    layout = FlatLayout({name: np.empty(shape) for name, shape in shapes.items()})
    return (
        TorchRunner(sides or torch.sides, layout, "float64", torch.device),
        OptaxRunner(sides or optax.sides, layout, "float64", optax.device),
    )


def shrunk(torch: TorchRunner, optax: OptaxRunner) -> tuple[TorchRunner, OptaxRunner]:
    """Return these runners if they are small, or else ones whose long axes are shorter."""
    shapes = torch.layout.shapes
    if torch.layout.sizes.sum() > _MAX_PROBE_WEIGHTS:
        sizes = sorted({size for shape in shapes.values() for size in shape})
        long = [size for size in sizes if size > 16]
        short = {size: 17 + long.index(size) if size > 16 else size for size in sizes}  # In order.
        shapes = {k: tuple(short[n] for n in s) for k, s in shapes.items()}
    if has_eight_bits(torch.optimizers, optax.state):
        shapes = too_small_to_quantize(shapes)
    return (torch, optax) if shapes == torch.layout.shapes else resized(torch, optax, shapes)


def quantizes(sides: Sides, start: Arrays, dtype: str, device: str) -> bool:
    """Whether either side has 8-bit state for leaves that are large enough."""
    layout = FlatLayout(start)
    runner = TorchRunner(sides, layout, dtype, device)
    runner.reset(layout.flatten(start))
    with jax.enable_x64(dtype == "float64"):
        leaves = {
            name: jax.ShapeDtypeStruct(x.shape, jnp.dtype(dtype)) for name, x in start.items()
        }
        return has_eight_bits(runner.optimizers, jax.eval_shape(sides.init, leaves))


def gradient_at(gradients: Gradients, layout: FlatLayout, step: int) -> GradientAt:
    """Fix the step of `gradients`, and make it take and return flat vectors."""

    def evaluate(point: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # A run that overflows is reported, not warned about.
            return layout.flatten(gradients(layout.split(point.copy()), step))

    return evaluate
