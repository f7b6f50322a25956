"""Load, soak and fault runs against a live server. See docs/loadtest.md."""
