"""The one reader of training configs. It imports neither framework, and holds none of their maths.

A config is followed whole, or the reader raises. There are two formats, which `is_for_trainer`
tells apart: our flat keys (`read_recipe`), and those of Hugging Face's Trainer (`read_arguments`).

- A *setting* is something that a config can set, under any of its spellings: `lr` and `base_lr`
  both give the setting `learning_rate`.
- A *recipe* is a config in our format once it is read, with each setting under our own key:
  `{"Opt": "AdamW", "lr": "1e-3"}` gives `{"optimizer": "adamw", "learning_rate": 0.001}`.
"""

from ._keys import is_unfollowed, setting_of, squash
from ._optimizers import IMPLEMENTATION, OPTIONS
from ._recipe import OWN_KEYS, Recipe, options_of, read_recipe
from ._trainer import DEFAULTS, Arguments, is_for_trainer, is_from_version_4, read_arguments
from ._values import flatten
