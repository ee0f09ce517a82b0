"""`compare`: two optimizers on one problem.

`_problem` makes the weights and gradients, or `_model_gradients` takes them from a model. Each of
`_runners` drives one framework. A lane (`_lanes`) steps the two together in one dtype, and `_judge`
turns their distance into a verdict. `_diagnose` then looks for the cause of a mismatch, and
`_ahead` looks past a match for what a long run would reach.
"""
