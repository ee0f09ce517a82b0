"""Check that a PyTorch optimizer and an Optax transformation take the same steps.

Data flows one way: a problem, two runs, measurements, findings, and then text.

- `_optimizer` holds `compare`. It steps both sides on the same gradients, and measures each leaf's
  error as a share of the distance that the leaf has travelled. After a mismatch it runs probes,
  such as zero gradients to show the weight decay alone.
- A `Finding` is one conclusion: its kind, where it shows, and the evidence. Code decides by the
  kind, and never by the wording.
- `_report` holds the `Report`, which shows measurements and findings as text, HTML, JSON or a plot.
- A `Pair` is two optimizers with the cases to try them on. `pairs` has this project's own, and
  `_cli` runs them, or the user's, as `optax-parity`.
"""

from parity_tests._config_file import read_config
from parity_tests._optimizer._compare import assert_parity, compare
from parity_tests._optimizer._pair import Case, Pair
from parity_tests._report import Finding, Report

__all__ = ["Case", "Finding", "Pair", "Report", "assert_parity", "compare", "read_config"]
