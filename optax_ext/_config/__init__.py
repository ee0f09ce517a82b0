"""An optimizer and its schedule from a training config."""

from optax_ext._config._factories import build_optimizer, get_optimizer, get_schedule, peak_rate
