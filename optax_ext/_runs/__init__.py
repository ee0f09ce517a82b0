"""A run on the Optax side, which can be saved and loaded without PyTorch.

`interop` does not build a transformation directly. It writes a **description**: a tree of `Call`s
(`_call`) to our public factories and to a few private **parts** (`_parts`), whose arguments are
plain values. Building that tree gives `Run.tx`. `Run.save` writes the same tree as JSON
(`_description`) beside the arrays (`_folder`), and `load_run` builds it again. So a loaded run
cannot differ from the one that was saved.

The names and the arguments of the parts are thereby a stored format, like the tree of the state.
"""

from ._run import Run, load_run

__all__ = ["Run", "load_run"]
