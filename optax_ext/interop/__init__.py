"""Move a training run between PyTorch and Optax: parameters, optimizer state and schedule.

A run has three parts, and each has a subpackage that says how the two frameworks correspond.

- The **mapping** (`optax_ext._mapping`) says which leaves stand for which tensors. A `Link` joins
  one tensor to its leaves: `Linear.weight` to the transposed `kernel`, or a packed attention
  projection to `query`, `key` and `value`. It knows nothing of optimizers.
- An **optimizer adapter** (`_optimizers`) says, for one PyTorch class, which Optax factory takes
  the same steps, how each option is spelt there, and which field holds each tensor of state.
  `AdamW`'s `exp_avg` is the twin's `mu`, for example, and is laid out by its parameter's link.
- A **scheduler adapter** (`_schedulers`) gives each group's rate as a function of the step, reads
  the present position, and puts the scheduler at another one.

A **plan** (`_plan`) puts the three together for the user's objects, and both directions start from
it. Data then flows one way: objects, plan, every check, and only then the first write. A check does
not raise. It adds a sentence to the plan's `Problems`, so that one error can list them all.

`to_optax` merges PyTorch's groups into as few transformations as it can (`_optax_side`), and fills
their state. It describes them in the terms of `optax_ext._runs`, which needs no PyTorch, so that a
run can be saved. `to_torch` searches an Optax state for each parameter's share, and writes it back.

The last check is a **trial** (`_trial`): both sides take a few steps on a miniature of the run.

The tree of `Run.opt_state` is a stored format, so the merging and the description must keep giving
the same tree for the same run. Only `_internals` touches private attributes of other libraries.
"""

from _optax_ext_common import require as _require

_require("optax_ext.interop", "torch")

from optax_ext._mapping import Layout
from optax_ext._runs import Run
from optax_ext.interop._links import Link, map_model  # For the model checker, as is Problems.
from optax_ext.interop._problems import Problems
from optax_ext.interop._to_optax import to_optax
from optax_ext.interop._to_torch import to_torch
from optax_ext.interop._trainer import from_trainer

__all__ = ["Layout", "Run", "from_trainer", "to_optax", "to_torch"]
