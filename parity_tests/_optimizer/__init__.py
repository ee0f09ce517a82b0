"""`compare`: two optimizers on one problem.

`_problem` makes weights and gradients, or `_model_gradients` takes them from a model. `_run` steps
both sides and gives the verdict, from `_errors` and `_tolerances`. Then `_diagnose` looks for the
cause of a mismatch, or `_ahead` looks past a match. All three step through `_stepping`.

Terms, for `torch.optim.SGD(lr=0.1)` against `optax.sgd(0.2)`:

- A *side* is PyTorch or Optax, with its optimizer, schedulers and hooks.
- A *leaf* is one array of weights, such as "bias".
- An *update* is what one step adds to the weights: −0.1·g and −0.2·g here. Steps count from 1.
- A leaf's *error* is the distance between the sides' weights, over the distance that PyTorch's
  have travelled: 1.0 after step 1. The verdict is about errors.
- The *gap* of two updates is the norm of their difference over the larger norm: 0.5.
- Their *factor* is the multiple of PyTorch's update that is nearest to Optax's: 2.
- A *probe* is a few steps on made-up weights and gradients. One at zero weights has no weight
  decay, and still shows the factor 2, so the cause is the learning rate.
- To *lift* a side is to run it in float64 even where it casts to less, as Muon does to bfloat16.
- A *twin* is this project's Optax port of a PyTorch optimizer: `optax_ext.torch_optim.sgd`.
"""

from ._alone import steps_alone
from ._compare import DEFAULT_STEPS, DTYPES, assert_parity, check_number, compare
from ._compiling import quick_options
from ._errors import FLOAT64_TOLERANCE
from ._flat import shortened
from ._pair import Case, Pair
from ._problem import LARGE_LEAVES, LEAVES, Arrays, bowl, starting_point
