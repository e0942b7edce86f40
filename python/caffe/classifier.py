"""Classifies images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import io
from ._image_model import ImageModel
from ._net import Path

_CROPS = 10
_CENTRE = 4


class Classifier(ImageModel):
    """Resizes each image to `image_dims`, by default the net's own size, and classifies crops of it."""

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims: Any = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims: Any = image_dims if image_dims is not None and len(image_dims) else self.crop_dims

    def predict(self, inputs: Iterable[NDArray[Any]], oversample: bool = True) -> NDArray[np.float32]:
        """A row of scores for each image of height x width x channels: the mean over ten crops, or the centre's."""

        def crops() -> Iterator[NDArray[np.float32]]:
            for image in inputs:
                ten = io.oversample([io.resize_image(image, self.image_dims)], self.crop_dims)
                yield from ten if oversample else [ten[_CENTRE]]

        scores = self._first_output(crops())
        if not oversample:
            return scores
        return scores.reshape(len(scores) // _CROPS, _CROPS, int(np.prod(scores.shape[1:]))).mean(axis=1)
