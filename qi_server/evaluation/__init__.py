"""Closed-loop evaluation: a simulated robot is driven by a live server, through the client."""
