"""`compare_models`: whether a JAX port computes what a PyTorch model does, and if not, where.

As an example, take `linear1 -> gelu -> linear2`, whose port uses the tanh approximation of GELU.

1. **Run both** (`_runs`, `_torch`), in float64, with PyTorch's weights copied into the JAX model. A
   *trial* is one batch with one set of weights, such as "perturbed weights, batch 1".
2. **Give the verdict.** The port is right if the loss and every parameter's gradient agree in every
   trial. PyTorch is run again with each result rounded as in float32, and what that changes is the
   *rounding error*. The tolerance is that error times a *margin*, which is 16 for the verdict.
3. **Match the activations** (`_locate`), if the verdict is a mismatch. Names and modules play no
   part in this. Each side keeps a *fingerprint* of every operation's result: quantiles and means,
   which no transpose or reshape changes. A PyTorch activation has a *match* if any JAX activation
   has its fingerprint, within the tolerance. Here `linear1` has one; `gelu` and `linear2` do not.
4. **Place the fault** at or near the first *suspect*: an activation with no match. Here that is
   `gelu`. PyTorch's `q @ k` has no match in a port that scales `q` first, but it is no suspect,
   because the softmax that is computed from it has one. Such a match *clears* it, if it is
   non-trivial and no earlier activation has claimed it. A value that uses no parameter, such as a
   mask, is never a suspect, but may be found to be the cause of one.
5. **Find the cause** (`_explain`). An *edit* changes one of PyTorch's operations during a run, and
   a *variant* is a guess at what the port does, in the form of edits: here, the tanh approximation.
   PyTorch is run with each variant. One is named only if it closes the gap on two sets of weights.
6. **Repeat** with those edits in place, to find the next fault. If no variant fits, the suspect is
   reported with no cause, and is *patched*: overwritten with JAX's activation, so that the rest of
   the forward pass can still be searched. The JAX model is never edited.

If there is no suspect but a gradient differs, steps 3 to 5 run on the gradients of the activations,
from the loss backwards. Gradients are never patched. A wrong eps can hide within the tolerance, so
it has a search of its own, which comes before step 5 and runs even after a match.

Those are the stages `forward` and `backward`. `_stages` runs them, then `_buffers` for BatchNorm's
running statistics, `_dropout` for its rates and places, `_precision` for the errors of half
precision, and `_update_stage` for the optimizers. It adds `_notes` on what is no fault.

A *recording* holds PyTorch's side of all this. `_make_recording` makes one, and `_recording` reads
it and stands where the live model would, with the same stages. It allows no edits, so the variants
are run when it is made, and the search ends at the first fault. Only `_torch`, `_explain`,
`_live_update`, `_as_trained` and `_make_recording` need PyTorch.
"""

from ._compare import (
    assert_models_match,
    checker_for,
    compare_models,
    compare_recording,
    record_model,
)
