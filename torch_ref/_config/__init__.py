"""An optimizer and its scheduler from a training config, in whichever trainer's spelling.

``_sections`` finds the part that names the optimizer. ``_recipe`` reads that by the spellings in
``_keys``, and lists what it does not follow. ``_factories`` then builds one of ``_optimizers``.
"""

from torch_ref._config._factories import get_optimizer, get_scheduler

__all__ = ["get_optimizer", "get_scheduler"]
