"""Check every pair and move runs on a GPU, then time the steps there.

The work is a list of jobs (`_jobs`), which other processes run, so that one which fails or hangs
costs no other its result. The checks (`_pairs`, `_moves`) share the card among many processes.
The timings (`_steps`) come afterwards, and have it to themselves.
"""
