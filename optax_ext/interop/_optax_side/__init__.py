"""The Optax form of a planned optimizer: its transformation, and what lies where in its state."""
