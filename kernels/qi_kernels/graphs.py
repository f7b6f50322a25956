"""Capturing and timing CUDA Graphs, on the current stream, which must not be the default one."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch
from torch.cuda import CUDAGraph


def capture(run: Callable[[], object], beside: CUDAGraph | None = None) -> CUDAGraph:
    """`run` must have run once before. The graph shares its working memory with `beside`."""
    graph = CUDAGraph()
    graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
    try:
        run()
    finally:
        graph.capture_end()
    return graph


def median_ms(graph: CUDAGraph, repeats: int = 7) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
