"""Classifies windows of images, as R-CNN does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import io
from ._image_model import ImageModel
from ._net import Path


@dataclass
class _Span:
    """One axis of a window with its context: the image's pixels, and where they go in the net's input."""

    source: slice
    target: slice

    @staticmethod
    def around(first: float, last: float, image_size: int, input_size: int, pad: int) -> _Span:
        half = (last - first + 1) / 2
        reach = half * input_size / (input_size - 2 * pad)
        start, end = round(first + half - reach), round(first + half + reach)
        scale = input_size / (end - start + 1)
        margin = round(max(0, -start) * scale)
        start, end = (min(max(edge, 0), image_size) for edge in (start, end))
        return _Span(slice(start, end), slice(margin, min(input_size, margin + round((end - start + 1) * scale))))


class Detector(ImageModel):
    """Warps each window to the net's input, of which a border of `context_pad` pixels shows the window's surroundings."""

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        _, channels, height, width = self.blobs[name].shape
        if not 0 <= 2 * (context_pad or 0) < min(height, width):
            raise ValueError(f"a context_pad of {context_pad} does not suit an input of {height} x {width}")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        # The image that the net sees as zeros.
        zeros = np.zeros((channels, height, width), np.float32)
        self.crop_mean = self.transformer.deprocess(name, zeros).reshape(height, width, channels)

    def crop(self, im: NDArray[Any], window: Sequence[float]) -> NDArray[Any]:
        """The window (top, left, bottom, right) of an image. Context beyond the image is the mean."""
        top, left, bottom, right = map(float, window)
        if not self.context_pad:
            return im[max(0, int(top)) : int(bottom), max(0, int(left)) : int(right)]
        height, width, _ = map(int, self.crop_dims)
        rows = _Span.around(top, bottom, im.shape[0], height, self.context_pad)
        columns = _Span.around(left, right, im.shape[1], width, self.context_pad)
        crop = self.crop_mean.copy()
        target = crop[rows.target, columns.target]
        target[...] = io.resize_image(im[rows.source, columns.source], target.shape)
        return crop

    def detect_windows(self, images_windows: Iterable[tuple[Path, Iterable[Sequence[float]]]]) -> list[dict[str, Any]]:
        """For each window of each file, a dict of its `filename`, the `window` and the net's `prediction`."""
        detections: list[dict[str, Any]] = []

        def crops() -> Iterator[NDArray[Any]]:
            for filename, windows in images_windows:
                image = io.load_image(filename)
                for window in windows:
                    detections.append({"filename": filename, "window": window})
                    yield self.crop(image, window)

        predictions = self._first_output(crops())
        return [{**detection, "prediction": prediction} for detection, prediction in zip(detections, predictions)]

    def detect_selective_search(self, image_fnames: Iterable[Path]) -> list[dict[str, Any]]:
        """`detect_windows` for the proposals of the package `selective_search_ijcv_with_python`, which needs MATLAB."""
        import selective_search_ijcv_with_python as search

        paths = [os.path.abspath(name) for name in image_fnames]
        return self.detect_windows(zip(paths, search.get_windows(paths, cmd="selective_search_rcnn")))
