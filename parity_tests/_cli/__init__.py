"""The work behind `optax-parity`: finding the targets that it names, and running them."""

from ._commands import check, list_pairs
from ._targets import find_targets
