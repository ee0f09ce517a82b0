"""A state that remembers how often its run's scheduler is stepped.

`interop.to_torch` needs that to place a scheduler. The tree of a state is a stored format and can
gain no leaf, so the number is kept on the class of its outermost tuple. A checkpoint that is
restored into such a state has it too.
"""

import functools
from typing import Any

import optax

from optax_ext._leaves import PyTree


def with_epochs(state: Any, steps_per_epoch: int) -> Any:
    """The same named tuple, as a subclass that has `steps_per_epoch` and its `plain_class`."""
    cls: type = type(state)
    return _subclass(cls, steps_per_epoch)(*state)


@functools.cache
def _subclass(cls: type, steps_per_epoch: int) -> type:
    def pickled(state: Any) -> Any:
        return with_epochs, (cls(*state), steps_per_epoch)

    members = dict(plain_class=cls, steps_per_epoch=steps_per_epoch)
    return type(cls.__name__, (cls,), {"__slots__": (), "__reduce__": pickled, **members})


def remembering_epochs(
    tx: optax.GradientTransformationExtraArgs, steps_per_epoch: int
) -> optax.GradientTransformationExtraArgs:
    """The same transformation, with a state made by `with_epochs`."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        updates, new_state = tx.update(grads, state, params, **extra)
        return updates, type(state)(*new_state)

    return optax.GradientTransformationExtraArgs(
        lambda params: with_epochs(tx.init(params), steps_per_epoch), update
    )
