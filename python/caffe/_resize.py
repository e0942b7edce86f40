"""Resizing of float images as Caffe 1.0 does it with scikit-image and SciPy: one matrix for each axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A Gaussian ends after so many standard deviations.
REACH = 4


def _taps(positions: NDArray[Any], order: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The pixels around each position, and their weights."""
    if order == 0:
        return [(np.floor(positions + 0.5), np.ones_like(positions))]
    before = np.floor(positions)
    return [(before, 1 - (positions - before)), (before + 1, positions - before)]


def _mirrored(pixels: NDArray[Any], size: int) -> NDArray[Any]:
    """Beyond each end the pixels go on in reverse, without repeating the last."""
    period = max(1, 2 * size - 2)
    return np.minimum(pixels % period, -pixels % period).astype(int)


def _matrix(positions: NDArray[Any], size: int, order: int, sigma: float) -> NDArray[Any]:
    """Blurs `size` pixels and samples them at the positions."""
    radius = int(REACH * sigma + 0.5)
    offsets = np.arange(-radius, radius + 1)
    blur = np.exp(-0.5 * (offsets / sigma) ** 2) if radius else np.ones(1)
    matrix, rows = np.zeros((len(positions), size)), np.arange(len(positions))[:, None]
    for pixels, weights in _taps(positions, order):
        np.add.at(matrix, (rows, _mirrored(pixels[:, None] + offsets, size)), np.outer(weights, blur / blur.sum()))
    return matrix.astype(np.float32)


def _by_centres(size: int, new_size: int, order: int) -> NDArray[Any]:
    step = size / new_size
    return _matrix((np.arange(new_size) + 0.5) * step - 0.5, size, order, max(0, (step - 1) / 2))


def _by_corners(size: int, new_size: int, order: int) -> NDArray[Any]:
    return _matrix(np.linspace(0, size - 1, new_size), size, order, 0)


def resize(image: NDArray[Any], height: int, width: int, order: int) -> NDArray[np.float32]:
    """Pictures, which have 1 or 3 channels, are antialiased. Other arrays keep their corners."""
    old_height, old_width, channels = image.shape
    if (old_height, old_width) == (height, width):
        return image.astype(np.float32)
    values, is_picture = image.astype(np.float32, copy=False), channels in (1, 3)
    if order not in (0, 1):
        return _with_splines(values, height, width, order, is_picture).astype(np.float32)
    matrix = _by_centres if is_picture else _by_corners
    rows = matrix(old_height, height, order) @ values.reshape(old_height, -1)
    resized = matrix(old_width, width, order) @ rows.reshape(height, old_width, channels)
    # Rounding must not take a value out of the image's range.
    return np.clip(resized, values.min(), values.max())


def _with_splines(values: NDArray[np.float32], height: int, width: int, order: int, is_picture: bool) -> NDArray[Any]:
    try:
        from scipy.ndimage import zoom
        from skimage import transform
    except ImportError as error:
        raise ImportError(f"resizing with interp_order={order} needs scikit-image: pip install scikit-image") from error
    if is_picture:
        return transform.resize(values.astype(np.float64), (height, width), order=order)
    return zoom(values, (height / values.shape[0], width / values.shape[1], 1), order=order)
