"""A run, and saving and loading one."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, Sharding

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, dotted, from_paths, integer, unbox
from optax_ext._packing import repack

from . import _folder, _format_1, _pieces
from ._call import Call, build_transformation
from ._description import from_json, to_json, with_option
from ._store import Store, open_store
from ._trees import only_weights, placement_problems, sharding_of

_TREES = ("params", "opt_state", "buffers")
_Shapes = dict[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run:
    """A run that has come from PyTorch. Print it to review the mapping and the optimizer.

    Attributes:
        params: The parameters, in the tree of `like`, or in a dict by PyTorch's names.
        tx: The transformation that takes the optimizer's steps. None if only weights were moved.
        opt_state: Its state, to be used in place of `tx.init(params)`.
        buffers: The buffers, in the tree that was given for them.
        step: The steps taken so far, as far as the optimizer or the scheduler has counted them.
        accumulation_steps: How many batches went into each step, if a Trainer said so. `tx` takes
            one whole step at each call, so your loop must accumulate.
    """

    params: PyTree
    tx: optax.GradientTransformationExtraArgs
    opt_state: Any
    buffers: PyTree
    step: int
    accumulation_steps: int = 1
    _table: str = ""
    _uncounted: int = -1  # Steps before the move that the state's count lacks, as SGD's may.

    def __post_init__(self) -> None:
        if self._uncounted < 0:  # A copy by `dataclasses.replace` keeps the original's value.
            object.__setattr__(self, "_uncounted", max(self.step - (_count(self) or 0), 0))

    def __repr__(self) -> str:
        return self._table

    def packed(self) -> "Run":
        """The same run with `pack=True` on each optimizer, for a model of many small leaves.

        It shares the parameters, and the state that is not packed, with this run.

        Raises:
            ValueError: If there is no transformation, or not the one that the run came with.
        """
        if (call := self._description("packed")) is None:
            raise ValueError("the run cannot be packed, because it has no tx")
        tx: Any = build_transformation(with_option(call, "pack", True))
        state = repack(self.opt_state, jax.eval_shape(tx.init, only_weights(self.params)))
        return replace(self, tx=tx, opt_state=state)

    def _description(self, verb: str) -> Call | None:
        if self.tx is not None and not hasattr(self.tx, "description"):
            raise ValueError(
                f"the run cannot be {verb}, because its tx is not the one that it came with. Use "
                "that one, and wrap it again afterwards"
            )
        return self.tx and self.tx.description

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to a folder, for `optax_ext.load_run`. It needs the extra `orbax`.

        A run that was saved there before is replaced, once the new one has been read back whole.
        To save after more training, use `dataclasses.replace(run, params=..., opt_state=...)`.
        The saved step follows the state's count. It is `step` only for a run that has no state.

        Args:
            path: A folder, or a `file://` or `gs://` URL.

        Raises:
            ValueError: If the transformation holds a function of your own, or is not the one that
                the run came with.
            FileExistsError: If the folder holds other things and no run.
            OSError: If the files cannot be written, or do not read back as they were written.
        """
        if jax.process_count() > 1:
            raise ValueError("a run is saved from one process; on several, use Orbax for its trees")
        trees = {name: only_weights(getattr(self, name)) for name in _TREES}
        trees["opt_state"] = self.opt_state  # `only_weights` would drop its 8-bit codes.
        index: dict[str, Any] = {
            "step": integer("step", _steps_taken(self), 0),
            "accumulation_steps": integer("accumulation_steps", self.accumulation_steps, 1),
            "table": self._table,
            "tx": to_json(self._description("saved")),
            **{name: [*_records(name, tree)] for name, tree in trees.items()},
        }
        tx = build_transformation(from_json(json.loads(json.dumps(index["tx"]))))  # As a load does.
        wanted = None if tx is None else jax.eval_shape(tx.init, trees["params"])
        for name in _TREES:
            paths = Counter(record["path"] for record in index[name]).items()
            _refuse("saved", (f"{name} has {n} leaves at {path}" for path, n in paths if n > 1))
        _refuse("saved", _mismatches("opt_state", by_path(self.opt_state), "tx", by_path(wanted)))
        arrays = {
            _key(name, number): leaf
            for name, tree in trees.items()
            for number, leaf in enumerate(by_path(tree).values())
            if leaf.size
        }
        _folder.write(open_store(path), index, arrays)


def load_run(path: str | os.PathLike[str], like: PyTree = None, *, buffers: PyTree = None) -> Run:
    """Load what `Run.save` wrote. It needs no PyTorch, and runs no code from the folder.

    Args:
        path: The folder, or its URL.
        like: A tree with the paths and shapes of the saved parameters, which may be abstract. The
            result has its tree and sharding, and the optimizer's state is sharded to match. By
            default the parameters are nested dicts, on the default device.
        buffers: As `like`, for the buffers.

    Raises:
        ValueError: If the files are damaged, or the trees do not fit them.
        FileNotFoundError: If a file is missing.
    """
    store = open_store(path)
    while True:
        index = _folder.read_index(store)
        try:
            return _load(store, index, like, buffers)
        except (OSError, ValueError):
            if _folder.read_index(store)["arrays"] == index["arrays"]:
                raise
            # A save has replaced the run meanwhile, so the new one is read.


def _load(store: Store, index: Mapping[str, Any], like: PyTree, buffers: PyTree) -> Run:
    try:
        call = from_json(index["tx"])
        if index["format"] == 1:  # The optimizers had no other rounding then.
            call = with_option(call, "rounding", "nearest")
        tx = build_transformation(call)
        saved = {name: {x["path"]: _shape(x) for x in index[name]} for name in _TREES}
        given = {"params": only_weights(like), "buffers": buffers}
        trees = {name: _nested(index[name]) if x is None else x for name, x in given.items()}
        facts = {name: integer(name, index[name], 0) for name in ("step", "accumulation_steps")}
        table = str(index["table"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{store.path}/{_folder.INDEX} cannot be read: {error!r}") from None
    _refuse("loaded", _load_problems(saved, trees))

    shardings = {name: by_path(jax.tree.map(sharding_of, unbox(x))) for name, x in trees.items()}
    placed = {k: x.update(sharding=shardings["params"].get(k)) for k, x in saved["params"].items()}
    params = from_paths(placed, trees["params"])
    trees["opt_state"], shardings["opt_state"] = _abstract_state(tx, params)
    state = by_path(trees["opt_state"])
    _refuse("loaded", _mismatches("the saved state", saved["opt_state"], "its tx", state))

    leaves = _read(store, index, saved, shardings)
    loaded = {name: from_paths(leaves[name], trees[name]) for name in _TREES}
    run = Run(**loaded, **facts, tx=tx, _table=table)
    return replace(run, step=_steps_taken(run))  # Format 1 may have a step that lags the state.


def _count(run: Run) -> int | None:
    """The steps that the optimizers in a run's state have counted, if it has any."""
    named = (x for path, x in by_path(run.opt_state).items() if path.split(".")[-1] == "count")
    # The moments of a parameter that is named "count" are floats.
    return max(
        (int(x) for x in named if jnp.issubdtype(jnp.result_type(x), jnp.integer)), default=None
    )


def _steps_taken(run: Run) -> int:
    return run.step if (count := _count(run)) is None else run._uncounted + count


def _key(tree: str, number: int) -> str:
    """A leaf's name among the files. Its path may hold any character."""
    return f"{tree}_{number}"


def _records(name: str, tree: PyTree) -> Iterator[dict[str, Any]]:
    for path, leaf in jax.tree.leaves_with_path(unbox(tree)):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name}.{dotted(path)} is a {type(leaf).__name__}, not an array")
        if not (leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)):
            raise TypeError(f"{name}.{dotted(path)} holds {leaf.dtype}, not numbers")
        keys = [getattr(key, "key", getattr(key, "idx", None)) for key in path]
        keys = [x if type(x) is int else dotted((key,)) for key, x in zip(path, keys, strict=True)]
        yield dict(path=dotted(path), keys=keys, shape=list(leaf.shape), dtype=leaf.dtype.name)


def _shape(record: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(record["shape"]), jnp.dtype(record["dtype"]))


def _nested(records: list[dict[str, Any]]) -> PyTree:
    root: dict[Any, Any] = {}
    for record in records:
        node, keys = root, [None, *record["keys"]]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = _shape(record)
    return root.get(None, {})


def _load_problems(saved: Mapping[str, _Shapes], trees: Mapping[str, PyTree]) -> Iterator[str]:
    for name, argument in (("params", "like"), ("buffers", "buffers")):
        yield from _mismatches(argument, by_path(trees[name]), "the saved run", saved[name])
        yield from placement_problems(trees[name])
    dtypes = {x.dtype for leaves in saved.values() for x in leaves.values()}
    if np.dtype(np.float64) in dtypes and jax.dtypes.canonicalize_dtype(float) != np.float64:
        yield "float64 would be cut to float32; turn on jax_enable_x64 first"


def _mismatches(
    name: str, leaves: Mapping[str, Any], other: str, wanted: Mapping[str, Any]
) -> Iterator[str]:
    for path in {**leaves, **wanted}:
        if path not in leaves or path not in wanted:
            has, lacks = (name, other) if path in leaves else (other, name)
            yield f"{has} has {path}, which {lacks} lacks"
        elif (found := np.shape(leaves[path])) != wanted[path].shape:
            yield f"{path} has shape {found} in {name}, and {wanted[path].shape} in {other}"


def _refuse(verb: str, problems: Iterator[str]) -> None:
    if lines := [f"\n  - {problem}" for problem in problems]:
        raise ValueError(f"The run cannot be {verb}:{some(lines, 10, between='')}")


def _abstract_state(tx: Any, params: PyTree) -> tuple[PyTree, dict[str, Sharding | None]]:
    """The state's tree, and the shardings that the compiler gives it to go with the parameters'."""
    if tx is None:
        return None, {}
    traced = jax.jit(tx.init).trace(params)
    if all(x.sharding is None for x in jax.tree.leaves(params)):
        return traced.out_info, {}
    return traced.out_info, by_path(traced.lower().compile().output_shardings)


def _read(
    store: Store,
    index: Mapping[str, Any],
    saved: Mapping[str, _Shapes],
    shardings: Mapping[str, Mapping[str, Sharding | None]],
) -> dict[str, dict[str, jax.Array]]:
    """The leaves of each tree. One that was given no place goes to all devices in use."""
    meshes = (x.mesh for x in shardings["params"].values() if isinstance(x, NamedSharding))
    mesh = next(meshes, jax.sharding.get_mesh())
    usual = jnp.zeros(()).sharding if mesh.empty else NamedSharding(mesh, jax.P())
    targets = {
        _key(name, number): shape.update(sharding=shardings[name].get(path) or usual)
        for name, shapes in saved.items()
        for number, (path, shape) in enumerate(shapes.items())
    }
    stored = {key: x for key, x in targets.items() if x.size}  # An empty leaf has no file.
    arrays = (_format_1 if index["format"] == 1 else _pieces).read(store, index, stored)
    for key in targets.keys() - stored.keys():
        arrays[key] = jnp.zeros_like(targets[key], device=targets[key].sharding)
    return {name: {x: arrays[_key(name, n)] for n, x in enumerate(saved[name])} for name in saved}
