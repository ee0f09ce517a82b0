"""After a match, try what a long run would meet and a short one does not."""

from ._late_steps import around_corners
from ._look import GROWTH, GROWTH_STEPS, Outlook, look_ahead, untested_features
