"""One call over several GPUs. The process that serves is rank 0, and starts one more for each other GPU."""
