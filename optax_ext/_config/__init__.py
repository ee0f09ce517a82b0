"""An optimizer and its schedule from a training config, in whichever trainer's spelling.

`_values` flattens the config and parses its values, and `_sections` finds the part that names the
optimizer. `_recipe` reads that by the spellings in `_keys`, and lists what it does not follow.
`_factories` then builds one of `_optimizers`. `torch_ref._config` must read every config alike.
"""

from optax_ext._config._factories import get_optimizer, get_schedule

__all__ = ["get_optimizer", "get_schedule"]
