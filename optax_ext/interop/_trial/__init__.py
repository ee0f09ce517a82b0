"""The last check of a move: both frameworks take a few steps on a miniature of the run.

The miniature (`_miniature`) is a copy of the optimizer and its scheduler, with their options and
step counts, over small stand-ins that keep each parameter's dtype, layout and strides. The real
code moves it, and `_stepping` compares the two sides. That finds a fault which no check foresaw,
such as a PyTorch kernel that treats some dtype or memory format in a way of its own.

`to_torch` also tries the user's `tx`. That takes every leaf, since a mask may name any of them,
unless `tx` is seen to be the optimizer's own twin (`_known`).

The weights, slots and gradients are made up. Nothing of the user's is read at full size or changed,
and no global random generator is used.
"""

from ._trials import try_to_optax, try_to_torch
