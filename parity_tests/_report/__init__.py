"""What a check found, and the forms in which it is shown. Nothing here runs an optimizer."""

from ._report import Report, write_json
from ._results import Finding, Kind, printable

__all__ = ["Finding", "Kind", "Report", "printable", "write_json"]
