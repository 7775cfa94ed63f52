"""The compute-intensive operations: a reference implementation of each, and its optimized kernels."""
