"""The Triton kernels. Only `qi_kernels.tuned` launches them."""
