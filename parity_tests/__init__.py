"""Check that a PyTorch optimizer and an Optax transformation take the same steps."""

from parity_tests._compare import assert_parity, compare
from parity_tests._config_file import read_config
from parity_tests._pair import Case, Pair
from parity_tests._report import Report

__all__ = ["Case", "Pair", "Report", "assert_parity", "compare", "read_config"]
