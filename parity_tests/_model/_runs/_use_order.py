"""The order in which each model first uses its weights, which helps to propose a `rename`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from optax_ext._core import by_path
from optax_ext._mapping import Order
from parity_tests._interpreter import inner_jaxprs

from ._batches import is_numeric, map_batch
from ._jax_models import Loss, TreeModel
from ._reference import Source

_BATCH = frozenset([""])  # Stands among the paths of leaves for a value that the batch has reached.


def use_order(source: Source, model: TreeModel, loss: Loss, batch: Any) -> Order | None:
    """Return PyTorch's names and JAX's paths in that order, or None if a model does not run."""
    arrays: list[Any] = []
    map_batch(lambda x: arrays.append(x) if is_numeric(x) else x, batch)

    def jax_loss(params: Any, others: list[Any]) -> Any:
        statistics, given = others[0], iter(others[1:])
        traced = map_batch(lambda x: next(given) if is_numeric(x) else x, batch)
        return model.call(loss, params, statistics, traced)[0]

    try:
        names = source.use_order(batch)
        return names, _jax_order(jax_loss, model.params, [model.statistics, *arrays])
    except Exception:  # The user's code will raise it again once the names match.
        return None


def _jax_order(loss: Callable[[Any, Any], Any], params: Any, others: Any) -> list[str]:
    """Return the paths of the leaves as each first meets the batch. A cast alone is no use."""
    used: list[str] = []

    def walk(jaxpr: Any, inputs: list[frozenset[str]]) -> list[frozenset[str]]:
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Any) -> list[frozenset[str]]:
            return [
                frozenset() if isinstance(x, core.Literal) else sources.get(x, frozenset())
                for x in variables
            ]

        for equation in jaxpr.eqns:
            given, sizes = read(equation.invars), (len(equation.invars), len(equation.outvars))
            inner = [
                x for x in inner_jaxprs(equation.params) if (len(x.invars), len(x.outvars)) == sizes
            ]
            every = frozenset[str]().union(*given)
            if inner:
                results = walk(inner[0], given)
            elif every >= _BATCH:
                used.extend(sorted(every - _BATCH))
                results = [_BATCH] * sizes[1]
            else:
                results = [every] * sizes[1]
            sources.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    leaves = [frozenset([path]) for path in by_path(params)]
    walk(
        jax.make_jaxpr(loss)(params, others).jaxpr,
        leaves + [_BATCH for _ in jax.tree.leaves(others)],
    )
    return list(dict.fromkeys(used))
