"""A replica for each GPU on Ray Serve, behind one WebSocket address.

Importing this does not import Ray, which reads some of its settings at import.
"""

from qi_server.fleet.cluster import ray_cluster
from qi_server.fleet.deploying import Fleet, serving_fleet

__all__ = ["Fleet", "ray_cluster", "serving_fleet"]
