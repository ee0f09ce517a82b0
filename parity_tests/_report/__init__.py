"""What a check found, and the forms in which it is shown. Nothing here runs an optimizer."""

from ._model_report import ModelReport
from ._model_results import Point
from ._progress import Progress, terminal_progress
from ._report import Report
from ._results import Finding, Kind, counted, factor_text, printable
from ._shown import save_plot, versions, write_json
