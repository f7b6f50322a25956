"""Weight updates in place.

A second network is built from the new tensors and tried, while the first serves. Its tensors are then copied
over the first one's, between two calls, so the graphs stay as they were captured.
"""

from qi_server.updates.updater import NO_UPDATES, Updater

__all__ = ["NO_UPDATES", "Updater"]
