"""Kernels for Hopper, in Gluon. They decide what loads when, which Triton's own pipeliner does not allow."""
