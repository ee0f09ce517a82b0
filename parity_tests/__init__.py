"""Check that an optimizer or a model does the same in PyTorch and in JAX.

Data flows one way: a problem, two runs, measurements, findings, and then text.

- `_optimizer` holds `compare`. It steps both sides on the same gradients, and measures each leaf's
  error as a share of the distance that the leaf has travelled. After a mismatch it runs probes,
  such as zero gradients to show the weight decay alone. After a match it looks ahead, at later
  steps, huge gradients and larger leaves.
- `_model` holds `compare_models`. It runs a model and its port on the same weights, and finds the
  first operation whose result, gradient or running statistic differs. `record_model` saves
  PyTorch's side in a file, against which `compare_recording` checks a port with no PyTorch.
- A `Finding` is one conclusion: its kind, where it shows, and the evidence. Code decides by the
  kind, and never by the wording.
- `_report` holds `Report` and `ModelReport`, which show the results as text, HTML, JSON or a plot.
- A `Pair` is two optimizers with the cases to try them on. `pairs` has this project's own, and
  `_cli` runs them, or the user's, as `optax-parity`.
"""

from _optax_ext_common import __version__ as __version__
from parity_tests._config_file import read_config
from parity_tests._model import assert_models_match, compare_models, compare_recording, record_model
from parity_tests._optimizer import Case, Pair, assert_parity, compare
from parity_tests._report import Finding, ModelReport, Report

__all__ = [
    "Case",
    "Finding",
    "ModelReport",
    "Pair",
    "Report",
    "assert_models_match",
    "assert_parity",
    "compare",
    "compare_models",
    "compare_recording",
    "read_config",
    "record_model",
]
