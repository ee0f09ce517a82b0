"""`compare_models`: a PyTorch model and its JAX port, on the same weights and batches.

The verdict rests on what training can see: the loss, each gradient and each running statistic, in
float64. A *trial* (`_trials`) measures those for one batch and one set of weights. Its tolerance
comes from running PyTorch again with every result rounded.

Everything else only explains a mismatch. Modules do not line up between ports, but values do:

- `_torch_tape` records PyTorch's operations, and `_jaxpr` JAX's. Neither keeps an activation.
- A PyTorch value has a *twin* (`_twins`) if some JAX value holds the same numbers in any order.
- A value with no twin is *harmless* if something computed from it has one, since the port then
  only took another route. `_blame` finds the first value that is not harmless.
- A *variant* (`_causes`) is PyTorch's operation done as a port might have done it. If the twins
  come back, that is the cause (`_confirm`). `_forward`, `_eps` and `_backward` try them.
- `_search` leaves the variant in place, and looks for the next fault. Where none fits, `_graft`
  hands PyTorch the value that JAX has, so as to go on.

`_last_position` lines up language models that drop a position at different points.
`_torch_side` and `_jax_side` hold the copies of the models. `_statistics` and `_update` are the
last two stages, and `_notes` lists what is worth knowing but is no fault.
"""
