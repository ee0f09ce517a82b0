"""Which parameters Muon takes, by their dotted names, and which of their axes make a matrix.

A layout has a letter for each axis: "o" for outputs, "i" for inputs, and "b" for an axis along
which separate matrices lie. A letter before "..." stands for any number of axes. Each framework
says what it knows of its layers, and the rest is decided here, so that both choose alike.
"""

from ._choosing import choose_layouts
from ._letters import ADAMW, Layouts, Shape, checked_layout, checked_layouts, size_of, spelled_out
from ._names import last_names
