"""Picks the steps of long curves that are worth drawing."""

import math

import numpy as np

MAX_POINTS = 600  # The most points that are drawn of one curve.


def thin(*curves: np.ndarray, most: int = MAX_POINTS) -> np.ndarray:
    """Returns about `most` positions, the same for all the curves, which have one length.

    Each stretch keeps its highest spike and its deepest dip, in whichever curve they are, and the
    start of a gap. A fifth of the positions are spaced geometrically, so that a logarithmic axis
    keeps its early steps.
    """
    length = len(curves[0])
    if length <= most:
        return np.arange(length)
    stretch = math.ceil(2 * length / (0.8 * most))
    table = np.pad(np.array(curves, float), ((0, 0), (0, -length % stretch)), "edge")
    gaps = ~np.isfinite(table)
    opens = (gaps & ~np.roll(gaps, 1, axis=1)).any(0).reshape(-1, stretch)
    blocks = np.where(gaps, 0, table).reshape(len(curves), -1, stretch)
    finite = ~gaps.reshape(blocks.shape)
    centre = blocks.sum(-1, keepdims=True) / finite.sum(-1, keepdims=True).clip(min=1)
    # Relative to the curve's size there, so that a small curve's spike counts as a large one's.
    size = np.abs(blocks).max(-1, keepdims=True).clip(min=np.finfo(float).tiny)
    departure = np.where(finite, blocks - centre, 0) / size
    starts = np.arange(0, length, stretch)
    kept = (
        np.geomspace(1, length, most // 5).round().astype(int) - 1,
        starts + departure.max(0).argmax(1),
        starts + departure.min(0).argmin(1),
        (starts + opens.argmax(1))[opens.any(1)],
    )
    return np.unique(np.concatenate(kept).clip(max=length - 1))
