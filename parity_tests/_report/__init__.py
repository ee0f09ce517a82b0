"""What a check found, and the forms in which it is shown. Nothing here runs an optimizer."""

from ._model_report import ModelReport
from ._model_results import Point
from ._report import Report
from ._results import Finding, Kind, counted, printable
from ._shown import write_json

__all__ = [
    "Finding",
    "Kind",
    "ModelReport",
    "Point",
    "Report",
    "counted",
    "printable",
    "write_json",
]
