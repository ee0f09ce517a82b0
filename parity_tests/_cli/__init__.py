"""The work behind `optax-parity`: finding the pairs that it names, and running them."""
