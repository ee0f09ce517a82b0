"""Move a training run between PyTorch and Optax: parameters, optimizer state and schedule.

The source uses these terms.

- A **twin** is the Optax function that takes the same steps as a PyTorch class. That of
  `torch.optim.AdamW` is `torch_optim.adamw`, and that of `StepLR` is `torch_optim.step_lr`.
- A **link** joins one tensor to the leaves that stand for it: `Linear.weight` to the transposed
  `kernel`, or a fused attention projection to `query`, `key` and `value`. The **mapping** is all
  the links of a model (`_links`, over `optax_ext._mapping`). It knows nothing of optimizers.
- A **slot** is a tensor in one parameter's optimizer state, such as `exp_avg`. It lies in a
  **field** of the twin's state, here `mu`, and is laid out by its parameter's link.
- An **adapter** tells how one PyTorch class and its twin correspond. An optimizer's (`_optimizers`)
  names the options and the slots. A scheduler's (`_schedulers`) gives each group's schedule.
- A schedule's **position** is counted in optimizer steps, and its **period** is the number of those
  in one of the scheduler's own steps, which PyTorch calls epochs. At position 250 with a period
  of 100, the scheduler is at epoch 2.
- A **plan** (`_plan`) is one of the user's optimizers with its two adapters and its links.
- A **problem** is a sentence that says why a move must be refused. A check adds it to a list and
  does not raise, so that one error can show them all.
- The **trial** (`_trial`) is the last check. Both frameworks take a few steps on a **miniature**: a
  copy of the optimizer over small **stand-ins**, such as a 17 by 18 matrix for a 768 by 3072 one.

Both directions go from the user's objects to plans, then through every check, and only then write.
`to_optax` merges PyTorch's groups into as few transformations as it can, and fills their state
(`_optax_side`). It describes them in the terms of `optax_ext._runs`, so that a run can be saved.
`to_torch` searches an Optax state for each parameter's slots, and writes them back (`_writing`).

The tree of `Run.opt_state` is a stored format, so the merging and the description must keep giving
the same tree for the same run. Only `_internals` touches private attributes of other libraries.
"""

from _optax_ext_common import require as _require

_require("optax_ext.interop", "torch")

from optax_ext._mapping import Layout
from optax_ext._runs import Run
from optax_ext.interop._arrays import as_numpy
from optax_ext.interop._converter import run_converter
from optax_ext.interop._describe import describe
from optax_ext.interop._to_optax import to_optax
from optax_ext.interop._to_torch import to_torch
from optax_ext.interop._trainer import from_trainer, to_trainer

# The other names above are for the model checker.
__all__ = ["Layout", "Run", "from_trainer", "to_optax", "to_torch", "to_trainer"]
