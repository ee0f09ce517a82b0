"""After a match, try what a long run would meet and a short one does not."""

from ._look import Outlook, look_ahead, untested_features
