"""The Triton kernels. Every launch goes through `qi_kernels.tuned`."""

from collections.abc import Callable

Launch = Callable[..., None]
"""Takes a kernel, its grid, and its arguments and options."""
