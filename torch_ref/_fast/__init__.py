"""What makes the plain steps fast. It holds no optimizer's maths.

A *leaf* is a tuple of one parameter θ, its gradient g and its state, such as ``(theta, g, m)``.
Each optimizer's step is written once, for leaves of ordinary tensors. Its class hands that function
:class:`Leaves` instead, which cuts large leaves into blocks and gathers small ones into lists.
"""

from torch_ref._fast._arithmetic import (
    Scalar,
    add,
    add_,
    average_,
    average_square_,
    count_,
    debias,
    descend_,
    number,
    scale_,
    sign_,
    stacked,
    wide,
    wide_dtype,
)
from torch_ref._fast._compiling import on_host, varying, where
from torch_ref._fast._leaves import Leaf, Leaves, without_autograd
from torch_ref._fast._norms import norm, pieces
