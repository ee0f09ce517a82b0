"""The Optax form of a planned optimizer: its transformation, and what lies where in its state."""

from ._filling import check_placement, check_state, copy_leaves, fill_run_state, in_train_mode
from ._merging import MergedGroup, MergedOptimizer, merge_groups
from ._state_search import FoundState, find_states
from ._transformation import describe, whole_stacks
