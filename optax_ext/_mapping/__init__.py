"""Which leaves of a JAX model stand for which tensors of a PyTorch one. It needs no PyTorch.

`match_model` takes a description of the tensors (`_description`) and pairs them with leaves by name
(`_matching`). It follows the conventions of Flax and Equinox (`_conventions`, `_recurrent`), and
the user's `rename`, `layouts`, `ignore` (`_names`) and `stack` (`_stacks`). It gives a `Match` for
each tensor, such as "`fc.weight`, transposed, is `fc.kernel`", which rearranges any values of that
tensor's shape: the weights, their gradient or an optimizer's moments.

Where a port has a converter, that is run to see where each weight goes (`_converter`, `_tracing`,
`_traced`), and names serve only to check its layouts (`_contradictions`). Where it has none and the
names differ, a `rename` is proposed (`_unmatched`).
"""

from optax_ext._runs import Arrangement, Layout, Shape

from ._contradictions import block_of
from ._converter import Split, filled_arrays, is_converter, trace_converter, trees_of
from ._description import TensorSpec
from ._matching import Match
from ._model import match_model
from ._names import Ignore, Ignored, Layouts, Rename, bare
from ._result import Matched
from ._stacks import Stacks
from ._tracing import Fill, Trace
from ._unmatched import Order
