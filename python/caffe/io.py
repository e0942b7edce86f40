"""Arrays from and to Caffe's messages and image files, and their preparation for a net."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrocaffe import _native

from ._resize import resize
from .proto import caffe_pb2

# The luminance of red, green and blue, as scikit-image takes it.
_GREY = np.array([[0.2125], [0.7154], [0.0721]])


def blobproto_to_array(blob: Any, return_diff: bool = False) -> NDArray[np.float64]:
    """The data or the diff of a `BlobProto`, in its shape."""
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    old_fields = ["num", "channels", "height", "width"]
    shape = [getattr(blob, field) for field in old_fields] if any(map(blob.HasField, old_fields)) else list(blob.shape.dim)
    return np.fromiter(values, np.float64, len(values)).reshape(shape)


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> Any:
    blob = caffe_pb2.BlobProto(data=_floats(arr))
    blob.shape.dim.extend(np.shape(arr))
    if diff is not None:
        if np.size(diff) != np.size(arr):
            raise ValueError(f"the diff has shape {np.shape(diff)}, but the data have {np.shape(arr)}")
        blob.diff.extend(_floats(diff))
    return blob


def _floats(array: ArrayLike) -> list[float]:
    return np.asarray(array, dtype=np.float64).ravel().tolist()


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=[array_to_blobproto(array) for array in arraylist]).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: NDArray[Any], label: int | None = None) -> Any:
    """A `Datum` of channels x height x width: of bytes if the array is of uint8, and else of floats."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum has channels, height and width, but the array has shape {arr.shape}")
    channels, height, width = arr.shape
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _floats(arr)}
    return caffe_pb2.Datum(channels=channels, height=height, width=width, label=label, **values)


def datum_to_array(datum: Any) -> NDArray[Any]:
    """Channels x height x width. An encoded image is decoded, blue first, as a data layer would."""
    if datum.encoded:
        return _decode(datum.data, "the Datum").transpose(2, 0, 1).copy()
    values = np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.fromiter(datum.float_data, np.float64)
    return values.reshape(datum.channels, datum.height, datum.width)


def _decode(file: bytes, source: str) -> NDArray[np.uint8]:
    pixels, (channels, height, width) = _native.decode_image(file, source)
    return np.frombuffer(pixels, np.uint8).reshape(height, width, channels)


def load_image(filename: str | os.PathLike[str] | BinaryIO, color: bool = True) -> NDArray[np.float32]:
    """Height x width x 3 of RGB, or x 1 without `color`, from 0 to 1. Transparency and EXIF's orientation are ignored."""
    if isinstance(filename, (str, os.PathLike)):
        with open(filename, "rb") as file:
            return load_image(file, color)
    pixels = _decode(filename.read(), ascii(getattr(filename, "name", "the image")))
    if pixels.shape[2] == 1:
        return np.divide(np.repeat(pixels, 3 if color else 1, axis=2), 255, dtype=np.float32)
    image = np.divide(pixels[:, :, 2::-1], 255, dtype=np.float32, order="C")
    return image if color else (image @ _GREY).astype(np.float32)


def resize_image(im: NDArray[Any], new_dims: Sequence[int], interp_order: int = 1) -> NDArray[np.float32]:
    """Resizes height x width x channels. Orders other than 0 (nearest) and 1 (linear) need scikit-image."""
    height, width = (int(size) for size in new_dims[:2])
    if im.ndim != 3 or im.size == 0 or min(height, width) < 1:
        raise ValueError(f"cannot resize an array of shape {im.shape} to {height} x {width}; expected height x width x channels")
    return resize(im, height, width, interp_order)


def oversample(images: Iterable[NDArray[Any]], crop_dims: Sequence[int]) -> NDArray[np.float32]:
    """Ten crops of each image: the four corners and the centre, and then the mirror images of those."""
    height, width = crop_dims
    crops = []
    for image in images:
        bottom, right = image.shape[0] - height, image.shape[1] - width
        if min(bottom, right) < 0:
            raise ValueError(f"an image of shape {image.shape} is too small for crops of {height} x {width}")
        corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        plain = [image[top : top + height, left : left + width] for top, left in corners]
        crops += plain + [crop[:, ::-1] for crop in plain]
    return np.array(crops, dtype=np.float32)


def _apply(operation: np.ufunc, values: NDArray[Any], operand: ArrayLike | None) -> None:
    if operand is not None:
        operation(values, operand, out=values)


class Transformer:
    """Prepares images for inputs of the given shapes: resize, transpose, channel swap, raw scale, mean, input scale."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise ValueError(f"'{in_}' is not one of the inputs {list(self.inputs)}")
        return tuple(self.inputs[in_])

    def preprocess(self, in_: str, data: NDArray[Any]) -> NDArray[np.float32]:
        """Makes one sample of an input from height x width x channels. `data` stays as it is."""
        size = self._shape(in_)[2:]
        sample = data.astype(np.float32) if data.shape[:2] == size else resize_image(data, size)
        if self.transpose.get(in_) is not None:
            sample = sample.transpose(self.transpose[in_])
        if self.channel_swap.get(in_) is not None:
            sample = sample[list(self.channel_swap[in_])]
        _apply(np.multiply, sample, self.raw_scale.get(in_))
        _apply(np.subtract, sample, self.mean.get(in_))
        _apply(np.multiply, sample, self.input_scale.get(in_))
        return sample

    def deprocess(self, in_: str, data: NDArray[Any]) -> NDArray[Any]:
        """Undoes `preprocess`, but for the resizing. Axes of size 1 are dropped."""
        self._shape(in_)
        image = np.array(data[0] if data.ndim == 4 and len(data) == 1 else data, dtype=np.result_type(data, np.float32))
        _apply(np.divide, image, self.input_scale.get(in_))
        _apply(np.add, image, self.mean.get(in_))
        _apply(np.divide, image, self.raw_scale.get(in_))
        if self.channel_swap.get(in_) is not None:
            image = image[np.argsort(self.channel_swap[in_])]
        if self.transpose.get(in_) is not None:
            image = image.transpose(np.argsort(self.transpose[in_]))
        return image.squeeze()

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """(2, 0, 1) puts an image's channels first."""
        if len(order) != len(self._shape(in_)) - 1:
            raise ValueError(f"the order {order} does not suit the samples of an input of shape {self._shape(in_)}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """(2, 1, 0) makes BGR of RGB."""
        if len(order) != self._shape(in_)[1]:
            raise ValueError(f"the order {order} does not suit the channels of an input of shape {self._shape(in_)}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """The factor before the mean is subtracted: 255 for a net that was trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """One value for each channel; or channels x height x width, which is resized if need be."""
        channels, *size = self._shape(in_)[1:]
        values = np.asarray(mean)
        planes = values[:, None, None] if values.ndim == 1 else values[None] if values.ndim == 2 else values
        if planes.ndim != 3 or len(planes) not in ([channels] if values.ndim == 1 else [1, channels]):
            raise ValueError(f"a mean of shape {values.shape} does not suit an input of shape {self._shape(in_)}")
        if values.ndim > 1 and list(planes.shape[1:]) != size:
            planes = resize_image(planes.transpose(1, 2, 0), size).transpose(2, 0, 1)
        self.mean[in_] = planes

    def set_input_scale(self, in_: str, scale: float) -> None:
        """The factor after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale
