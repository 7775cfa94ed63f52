"""Softmax cross-entropy over a vocabulary, computed together with the output matmul."""
