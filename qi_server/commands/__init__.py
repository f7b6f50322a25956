"""Subcommands of `qi`. What needs torch is imported inside each, so that `--help` is quick."""
