"""Whether the served actions are the right ones."""
