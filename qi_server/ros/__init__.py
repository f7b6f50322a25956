"""The ROS 2 bridge: a client of the server that speaks DDS, and needs neither ROS nor torch."""
