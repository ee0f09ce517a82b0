"""Checkpoints that a release saved, and the runs that they come from.

A file is never rewritten: a change of layout needs a migration and a new folder. Each module here
has `CASES`, the `path` of a case's file, and its `contents`.
"""

from pathlib import Path

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2")  # Only the folder of a saved run changed.
