"""Writes the cases whose gradients PyTorch computes. It needs NumPy, PyTorch and opencv-python-headless 4."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from case_files import Array, Shape, inputs_of, layer, run_opencv, write_case


def case(
    name: str,
    layers: str,
    inputs: dict[str, Shape | Array],
    equivalent: Callable[..., Array] | None = None,
    params: dict[str, Shape] | None = None,
    opencv: bool = True,
) -> None:
    """OpenCV computes the top `y` if it can. PyTorch's equivalent, of the inputs and the parameters, gives the gradients."""
    random = np.random.default_rng(zlib.crc32(name.encode()))

    def draw(shape: Shape | Array) -> Array:
        return np.asarray(random.normal(size=shape) if isinstance(shape, tuple) else shape, np.float32)

    given, weights = ({key: draw(shape) for key, shape in shapes.items()} for shapes in (inputs, params or {}))
    definition = inputs_of(given) + layers
    tensors = {f"input/{key}": values for key, values in given.items()}
    if opencv:
        tensors["output/y"] = run_opencv(definition, given, weights)
    if equivalent:
        keys = [f"input_diff/{key}" for key in given] + [f"param_diff/{key}" for key in weights]
        operands = [torch.tensor(values, dtype=torch.float64, requires_grad=True) for values in (given | weights).values()]
        top = equivalent(*operands)
        expected = tensors.setdefault("output/y", top.detach().numpy())
        np.testing.assert_allclose(top.detach().numpy(), expected, rtol=1e-4, atol=1e-4, err_msg=name)
        tensors["top_diff/y"] = draw(tuple(top.shape))
        top.backward(torch.tensor(tensors["top_diff/y"], dtype=torch.float64))
        tensors |= {key: operand.grad.numpy() for key, operand in zip(keys, operands) if operand.grad is not None}
    peers = ["OpenCV " + cv2.__version__] * opencv + ["PyTorch " + torch.__version__] * bool(equivalent)
    write_case(name, definition, tensors, weights, peers)


def convolution(bottom: str, top: str, outputs: int, settings: str = "kernel_size: 3 pad: 1") -> str:
    return layer("Convolution", bottom, f"convolution_param {{ num_output: {outputs} bias_term: false {settings} }}", top)


def between_convolutions(name: str, kind: str, settings: str, equivalent: Callable[[Array], Array], opencv: bool) -> None:
    """There the layer meets images in the backends' own layout."""
    layers = convolution("x", "a", 12) + layer(kind, "a", settings, "b") + convolution("b", "y", 4)

    def whole(x: Array, first: Array, second: Array) -> Array:
        return F.conv2d(equivalent(F.conv2d(x, first, padding=1)), second, padding=1)

    params: dict[str, Shape] = {"a/0": (12, 3, 3, 3), "y/0": (4, 12, 3, 3)}
    case(f"{name}_between_convolutions", layers, {"x": (2, 3, 4, 5)}, whole, params, opencv)


def permute(order: Sequence[int]) -> str:
    return "permute_param { " + " ".join(f"order: {axis}" for axis in order) + " }"


def permute_cases() -> None:
    def one(name: str, shape: Shape, order: list[int]) -> None:
        whole = order + [axis for axis in range(len(shape)) if axis not in order]
        case(f"permute_{name}", layer("Permute", "x", permute(order)), {"x": shape}, lambda x: x.permute(whole), opencv=order == whole)

    one("channels_last", (2, 5, 3, 4), [0, 2, 3, 1])
    one("channels_first", (2, 3, 4, 9), [0, 3, 1, 2])
    one("reversed", (2, 3, 4, 5), [3, 2, 1, 0])
    one("partial_order", (2, 3, 4, 5), [2])
    one("matrix", (19, 11), [1, 0])
    one("five_axes", (2, 3, 1, 4, 8), [1, 3, 0, 2, 4])
    between_convolutions("permute", "Permute", permute([0, 1, 3, 2]), lambda x: x.permute(0, 1, 3, 2), True)


def normalize_cases() -> None:
    def one(name: str, shape: Shape, across: bool, shared: bool, eps: float) -> None:
        def equivalent(x: Array, scale: Array) -> Array:
            squares = x.square().sum(list(range(1, x.dim() if across else 2)), keepdim=True)
            return x / (squares + eps).sqrt() * scale.reshape([1, -1] + [1] * (x.dim() - 2))

        settings = f"norm_param {{ across_spatial: {across} channel_shared: {shared} eps: {eps} }}".lower()
        params = {"y/0": () if shared else shape[1:2]}
        case(f"normalize_{name}", layer("Normalize", "x", settings), {"x": shape}, equivalent, params, shared or not across)

    one("as_in_ssd", (2, 9, 3, 4), False, False, 1e-10)
    one("pixels_shared_scale", (2, 5, 3, 2), False, True, 0.5)
    one("items", (3, 4, 2, 3), True, False, 0.1)
    one("items_shared_scale", (3, 4, 2, 3), True, True, 1e-10)
    one("vectors", (3, 17), True, True, 1e-10)


def mobile_cases() -> None:
    image, spread = (2, 6, 5, 4), np.linspace(-9, 9, 120).reshape(2, 3, 4, 5)
    # OpenCV scales the third bottom, where SENet scales the second.
    axpy = layer("Axpy", "a x z")
    case("axpy", axpy, {"a": (2, 6, 1, 1), "x": image, "z": image}, lambda a, x, z: a * x + z, opencv=False)
    case("axpy_flat_factors", axpy, {"a": (2, 6), "x": image, "z": image}, lambda a, x, z: a[..., None, None] * x + z, opencv=False)
    case("relu6", layer("ReLU6"), {"x": spread}, F.relu6)
    leaky = layer("ReLU6", "x", "relu6_param { negative_slope: 0.25 }")
    case("relu6_leaky", leaky, {"x": spread}, lambda x: F.leaky_relu(x, 0.25).clamp(max=6), opencv=False)

    def depthwise(name: str, kind: str, settings: str, filters: Shape, **geometry: Any) -> None:
        layers = layer(kind, "x", f"convolution_param {{ num_output: {filters[0]} {settings} }}")
        params = {"y/0": filters} if "bias_term: false" in settings else {"y/0": filters, "y/1": filters[:1]}
        known = kind == "ConvolutionDepthwise"
        case(f"depthwise_{name}", layers, {"x": image}, lambda *operands: F.conv2d(*operands, groups=6, **geometry), params, known)

    depthwise("without_group", "ConvolutionDepthwise", "kernel_size: 3 stride: 2 pad: 1", (6, 1, 3, 3), stride=2, padding=1)
    depthwise("oblong", "ConvolutionDepthwise", "kernel_h: 3 kernel_w: 1 group: 6 bias_term: false", (6, 1, 3, 1))
    depthwise("dilated", "DepthwiseConvolution", "kernel_size: 3 pad: 2 dilation: 2 group: 6", (6, 1, 3, 3), padding=2, dilation=2)
    depthwise("multiplier", "DepthwiseConvolution", "kernel_size: 2 group: 6", (12, 1, 2, 2))

    def shuffle(group: int, shape: Shape) -> None:
        layers = layer("ShuffleChannel", "x", f"shuffle_channel_param {{ group: {group} }}")
        case(f"shuffle_{group}_groups", layers, {"x": shape}, lambda x: F.channel_shuffle(x, group))

    shuffle(1, image)
    shuffle(2, (1, 22, 3, 2))
    shuffle(3, image)
    between_convolutions("shuffle", "ShuffleChannel", "shuffle_channel_param { group: 4 }", lambda x: F.channel_shuffle(x, 4), True)
    floor = layer("Pooling", "x", "pooling_param { pool: MAX kernel_size: 3 stride: 2 ceil_mode: false }")
    case("pooling_ceil_mode_false", floor, {"x": (1, 2, 6, 8)}, lambda x: F.max_pool2d(x, 3, 2))
    dropout = layer("Dropout", "x", "dropout_param { dropout_ratio: 0.25 scale_train: false }")
    case("dropout_scaled_in_testing", dropout, {"x": image}, lambda x: x * 0.75)


def upsample_cases() -> None:
    def nearest(name: str, settings: str, factors: tuple[int, int]) -> None:
        layers = layer("Upsample", "x", f"upsample_param {{ {settings} }}")
        case(f"upsample_{name}", layers, {"x": (2, 3, 4, 5)}, lambda x: F.interpolate(x, scale_factor=factors), opencv=False)

    nearest("twice", "scale: 2", (2, 2))
    nearest("thrice", "scale: 3.0", (3, 3))
    nearest("oblong", "scale_h: 1 scale_w: 4", (1, 4))
    nearest("to_a_size", "upsample_h: 12 upsample_w: 10", (3, 2))
    between_convolutions("upsample", "Upsample", "upsample_param { scale: 2 }", lambda x: F.interpolate(x, scale_factor=2), False)

    def unpool(name: str, shape: Shape, kernel: int, stride: int, settings: str) -> None:
        def equivalent(x: Array) -> Array:
            pooled, mask = F.max_pool2d(x, kernel, stride, ceil_mode=True, return_indices=True)
            return F.max_unpool2d(pooled.tanh(), mask, kernel, stride, output_size=shape[2:])

        layers = layer("Pooling", "x", f"pooling_param {{ pool: MAX kernel_size: {kernel} stride: {stride} }}", "pooled mask")
        layers += layer("TanH", "pooled", "", "bent") + layer("Upsample", "bent mask", f"upsample_param {{ {settings} }}")
        case(f"unpool_{name}", layers, {"x": shape}, equivalent, opencv=False)

    unpool("as_in_segnet", (2, 3, 6, 8), 2, 2, "scale: 2")
    unpool("odd_height", (1, 2, 5, 6), 2, 2, "scale: 2 pad_out_h: true")
    unpool("overlapping_windows", (1, 2, 37, 35), 3, 2, "upsample_h: 37 upsample_w: 35")


def interp_cases() -> None:
    def resize(size: tuple[int, int], start: int = 0, end: int | None = None) -> Callable[..., Array]:
        return lambda x, *_: F.interpolate(x[..., start:end, start:end], size, mode="bilinear", align_corners=True)

    def one(name: str, settings: str, equivalent: Callable[..., Array], opencv: bool = True) -> None:
        case(f"interp_{name}", layer("Interp", "x", f"interp_param {{ {settings} }}"), {"x": (2, 3, 5, 9)}, equivalent, opencv=opencv)

    one("larger", "height: 12 width: 14", resize((12, 14)))
    one("smaller", "height: 3 width: 4", resize((3, 4)))
    one("one_pixel_high", "height: 1 width: 9", resize((1, 9)))
    one("zoom", "zoom_factor: 3", resize((13, 25)))
    one("shrink", "shrink_factor: 3", resize((2, 3)), False)
    one("shrink_and_zoom", "shrink_factor: 4 zoom_factor: 3", resize((4, 7)), False)
    one("cropped", "zoom_factor: 2 pad_beg: -1 pad_end: -2", resize((3, 11), 1, -2), False)
    case("interp_of_one_pixel", layer("Interp", "x", "interp_param { height: 3 width: 4 }"), {"x": (2, 5, 1, 1)}, resize((3, 4)))
    case("interp_like_a_bottom", layer("Interp", "x like"), {"x": (1, 2, 3, 4), "like": (1, 2, 7, 6)}, resize((7, 6)), opencv=False)
    between_convolutions("interp", "Interp", "interp_param { height: 7 width: 6 }", resize((7, 6)), True)


def roi_cases() -> None:
    def one(name: str, shape: Shape, rows: int, columns: int, scale: float, regions: list[list[float]]) -> None:
        layers = layer("ROIPooling", "x rois", f"roi_pooling_param {{ pooled_h: {rows} pooled_w: {columns} spatial_scale: {scale} }}")
        # The values are 1 + their rank, so that OpenCV's output tells which of them won.
        values = np.random.default_rng(1).permutation(np.prod(shape)).reshape(shape).astype(np.float32) + 1
        inputs = {"x": values, "rois": np.array(regions, np.float32)}
        winners = run_opencv('input: "x" input: "rois"\n' + layers, inputs, {}).astype(np.int64)
        case(f"roi_pooling_{name}", layers, inputs, lambda x, _: F.pad(x.flatten().sort().values, (1, 0))[winners])

    one("whole_and_parts", (2, 3, 8, 9), 2, 3, 1, [[0, 0, 0, 8, 7], [1, 2, 1, 6, 5], [1, 2, 1, 6, 6], [0, 4, 4, 4, 4]])
    one("as_in_fast_rcnn", (1, 18, 9, 12), 7, 7, 0.0625, [[0, 10, 20, 150, 130], [0, 33.3, 7.9, 90.2, 60], [0, 0, 0, 191, 143]])
    one("beyond_the_image", (1, 2, 6, 6), 3, 2, 0.5, [[0, -6, -4, 6, 8], [0, 8, 6, 30, 20], [0, 40, 40, 50, 50], [0, 8, 8, 2, 2]])


def prior_box_cases() -> None:
    def one(name: str, settings: str) -> None:
        layers = layer("PriorBox", "x image", f"prior_box_param {{ {settings} }}")
        case(f"prior_box_{name}", layers, {"x": (2, 1, 3, 4), "image": (2, 1, 20, 30)})

    one("defaults", "min_size: 9 aspect_ratio: 2 variance: 0.1")
    one("as_in_ssd", "min_size: 6 max_size: 11 aspect_ratio: [2, 3] clip: false variance: [0.1, 0.1, 0.2, 0.2] step: 8 offset: 0.5")
    one("several_sizes", "min_size: [4, 8] max_size: [8, 15] aspect_ratio: [1, 2, 0.5] clip: true variance: 0.3")
    one("unflipped", "min_size: [4, 8, 12] aspect_ratio: 1.5 flip: false clip: false variance: 1 step_h: 5 step_w: 7 offset: 0.25")
    one("explicit_sizes", "width: [3, 9] height: [7, 2] clip: false variance: 0.1")
    one("several_offsets", "min_size: 5 clip: false variance: 0.1 offset_h: [0.25, 0.75] offset_w: [0.5, 0.1]")


def detection(settings: str, classes: int = 4, nms: str = "nms_threshold: 0.45 top_k: 100") -> str:
    """OpenCV has no defaults for some settings."""
    defaults = {"share_location": "true", "background_label_id": "0", "keep_top_k": "200", "code_type": "CENTER_SIZE"}
    settings += "".join(f" {name}: {value}" for name, value in defaults.items() if name not in settings)
    return layer(
        "DetectionOutput", "loc conf priors", f"detection_output_param {{ num_classes: {classes} {settings} nms_param {{ {nms} }} }}"
    )


def detection_cases() -> None:
    def one(name: str, layers: str, images: int = 1, locations: int = 1, side: float = 1) -> None:
        random, count = np.random.default_rng(len(name)), 40
        corners = random.uniform(0, 0.7, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(0.2, 0.5, (count, 2))]) * side
        priors = np.stack([boxes, np.tile([0.1, 0.1, 0.2, 0.2], (count, 1))]).reshape(1, 2, -1)
        priors = priors[:, :1] if "variance_encoded" in layers else priors
        offsets = random.normal(0, 0.4, (images, count * 4 * locations))
        case(f"detection_{name}", layers, {"loc": offsets, "conf": random.uniform(-0.1, 1, (images, count * 4)), "priors": priors})

    one("as_in_ssd", detection("confidence_threshold: 0.3"))
    one("batch_keeps_few", detection("confidence_threshold: 0.01 keep_top_k: 7"), images=3)
    one("few_enter", detection("confidence_threshold: 0.2", nms="nms_threshold: 0.2 top_k: 5"))
    one("no_threshold", detection("", nms="nms_threshold: 0.7"))
    one("corners", detection("confidence_threshold: 0.6 code_type: CORNER"))
    one("no_background", detection("confidence_threshold: 0.7 background_label_id: -1 share_location: false"), locations=4)
    one("own_locations", detection("confidence_threshold: 0.5 share_location: false background_label_id: 2"), 2, 4)
    one("encoded_variance", detection("confidence_threshold: 0.5 variance_encoded_in_target: true clip: true"))
    one("in_pixels", detection("confidence_threshold: 0.4 normalized_bbox: false"), side=12)

    layers = convolution("x", "features", 8, "kernel_size: 3 stride: 2") + layer("ReLU6", "features", "", "bounded")
    layers += layer("Normalize", "bounded", "norm_param { across_spatial: false channel_shared: false }", "unit")
    for head, outputs in ("loc", 16), ("logits", 12):
        layers += convolution("unit", f"{head}_map", outputs) + layer("Permute", f"{head}_map", permute([0, 2, 3, 1]), f"{head}_last")
        layers += layer("Flatten", f"{head}_last", "", head)
    layers += layer("Reshape", "logits", "reshape_param { shape { dim: [0, -1, 3] } }", "rows")
    layers += layer("Softmax", "rows", "softmax_param { axis: 2 }", "scores") + layer("Flatten", "scores", "", "conf")
    boxes = "prior_box_param { min_size: 4 max_size: 7 aspect_ratio: 2 clip: false variance: [0.1, 0.1, 0.2, 0.2] }"
    layers += layer("PriorBox", "unit x", boxes, "priors") + detection("confidence_threshold: 0.8 keep_top_k: 30", classes=3)
    params: dict[str, Shape] = {"features/0": (8, 3, 3, 3), "unit/0": (8,), "loc_map/0": (16, 8, 3, 3), "logits_map/0": (12, 8, 3, 3)}
    case("small_ssd", layers, {"x": (2, 3, 11, 13)}, params=params)


if __name__ == "__main__":
    permute_cases()
    normalize_cases()
    mobile_cases()
    upsample_cases()
    interp_cases()
    roi_cases()
    prior_box_cases()
    detection_cases()
