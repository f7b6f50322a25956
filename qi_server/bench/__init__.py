"""`qi bench`."""
