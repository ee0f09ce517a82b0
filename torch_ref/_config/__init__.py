"""An optimizer and its scheduler from a training config."""

from torch_ref._config._factories import get_optimizer, get_scheduler
