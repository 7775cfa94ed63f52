"""Correlations and vector normalization. SciPy is imported lazily, because prediction does not need it."""

import warnings

import numpy as np


def compute_correlations(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Return the Pearson and Spearman correlations, or 0 where they are undefined, as for a constant array."""
    from scipy import stats

    if len(targets) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    with warnings.catch_warnings(action="ignore"):  # SciPy warns of a constant array, and returns NaN.
        results = [correlate(targets, predictions.astype(float))[0] for correlate in (stats.pearsonr, stats.spearmanr)]
    return dict(zip(("pearson", "spearman"), np.nan_to_num(results).tolist(), strict=True))


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
