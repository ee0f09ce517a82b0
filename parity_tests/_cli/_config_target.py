"""What `--config FILE` checks."""

from collections.abc import Mapping

from parity_tests._config_file import read_config
from parity_tests._extras import require
from parity_tests._optimizer._pair import Pair
from parity_tests._report import printable


def config_target(path: str) -> Pair:
    config = read_config(path)
    if "optimizer" not in (str(key).lower() for key in config):
        sections = [key for key, value in config.items() if isinstance(value, Mapping)]
        hint = f"; sections such as {sections[0]!r} are not searched" if sections else ""
        raise ValueError(f"{path} has no key 'optimizer' at its top level{hint}")
    require("torch")
    from optax_ext._config import ignored_keys

    from ._config_pair import config_pair

    try:
        pair = config_pair(config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    if note := ignored_keys(path, config):
        print(printable(note))
    return pair
