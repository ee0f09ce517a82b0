"""Write the checkpoints that are missing, as for a new optimizer: `python -m tests.checkpoints`."""

import jax

from tests.checkpoints import (
    format_2_runs,
    moved_runs,
    optax_states,
    recordings,
    saved_runs,
    torch_states,
)


def write_missing():
    for side in (optax_states, torch_states, moved_runs, saved_runs, format_2_runs, recordings):
        for name in side.CASES:
            if not (path := side.path(name)).exists():
                with jax.enable_x64(True):
                    contents = side.contents(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)
                print(f"Wrote {path}")


if __name__ == "__main__":
    write_missing()
