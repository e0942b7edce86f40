"""Blobs, and NumPy's views of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrocaffe import _native
from ferrocaffe.errors import ShapeError, StateError

_FLOAT = np.dtype(np.float32).str


class _Memory:
    """The `base` of a view. While it lives, the engine keeps the memory in step with the blob."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, blob: _native.Handle, diff: bool) -> None:
        self.owner, address, shape = _native.blob_view(blob, diff)
        self.__array_interface__ = {"version": 3, "typestr": _FLOAT, "shape": shape, "data": (address, False)}


class Blob:
    """Values and their gradient. Nets make blobs, and a blob outlives its net."""

    def __init__(self, handle: _native.Handle) -> None:
        self._handle = handle

    @property
    def data(self) -> NDArray[np.float32]:
        """A writable view of the values. It stays true until the blob grows beyond its largest size so far."""
        return np.asarray(_Memory(self._handle, False))

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self.data[...] = values

    @property
    def diff(self) -> NDArray[np.float32]:
        """The same for the gradient."""
        return np.asarray(_Memory(self._handle, True))

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        self.diff[...] = values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_native.blob_shape(self._handle))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def _legacy_size(self, axis: int) -> int:
        shape = self.shape
        if len(shape) > 4:
            raise ShapeError(f"a blob of shape {shape} has no num, channels, height and width; use its shape")
        return shape[axis] if axis < len(shape) else 1

    def reshape(self, *sizes: SupportsIndex) -> None:
        """Without sizes it makes a scalar. Beyond the largest count so far, the values become zeros."""
        _native.blob_reshape(self._handle, sizes)

    def __repr__(self) -> str:
        return f"<caffe.Blob of shape {self.shape}>"


class BlobVec(list[Blob]):
    """The parameters of a layer."""

    def __init__(self, blobs: Iterable[Blob] = ()) -> None:
        super().__init__(blobs)
        self._is_in_net = False

    def add_blob(self, *sizes: SupportsIndex) -> None:
        """Gives a Python layer a further parameter, of zeros."""
        if self._is_in_net:
            raise StateError("a layer can add parameters only in its setup")
        self.append(Blob(_native.blob_new(sizes)))

    def __setitem__(self, index: Any, blob: Any) -> None:
        """Makes a net's parameter use the very values of another blob."""
        if not self._is_in_net:
            super().__setitem__(index, blob)
        elif isinstance(blob, Blob):
            _native.blob_share(self[index]._handle, blob._handle)
        else:
            raise TypeError(f"a parameter can be replaced by a Blob, not by {type(blob).__name__}; assign to its data[...]")
