"""A Hugging Face Trainer's run as PyTorch objects, which then move like any others.

A live Trainer has the objects already, or knows how to make them (`_live`). A checkpoint folder
(`_folder`) has only their contents, in files that are read without running code (`_files`). Its
weights are put into a copy of the model (`_weights`), and its optimizer and scheduler are made
again from the saved arguments (`_rebuilding`). The folder does not record what the run really used,
so all that it does record is compared with what was made, and its files with each other (`_steps`).
A PEFT adapter's folder lacks the frozen weights, so those of the model are checked (`_base`).
The way back (`_to_trainer`) writes such a folder, since a Trainer resumes from nothing else.

The two exports can be imported without transformers.
"""

from ._from_trainer import from_trainer
from ._to_trainer import to_trainer
