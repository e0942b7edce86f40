"""What Classifier and Detector share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrocaffe.errors import DefinitionError

from ._context import TEST
from ._net import Net, Path
from .io import Transformer


class ImageModel(Net):
    """A trained net whose first input takes images, with the `transformer` that prepares them."""

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise DefinitionError(f"{model_file}: the net needs an input of batch x channels x height x width")
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _first_output(self, images: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
        """A row for each image. Only one batch of them is in memory at a time."""
        name, output = self.inputs[0], self.outputs[0]
        samples = (self.transformer.preprocess(name, image) for image in images)
        rows = [np.zeros((0, *self.blobs[output].shape[1:]), np.float32)]
        while batch := list(islice(samples, self.blobs[name].num)):
            rows.append(self.forward_all(None, **{name: np.stack(batch)})[output])
        return np.concatenate(rows[1:] or rows)
