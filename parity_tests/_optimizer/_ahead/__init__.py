"""What a long run would reach, and a short one does not.

A `Trial` steps both sides on gradients of its own, and compares each step by itself. `_scan` makes
a trial visit late steps without taking those between, by moving the `_clocks` of both sides.
`_look` runs that scan, and trials with huge gradients, large leaves and a Hessian. In half
precision it also asks `_small_steps` whether just one side loses them.
"""
