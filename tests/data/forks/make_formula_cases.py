"""Writes the cases that `formulas.py` computes. It needs NumPy and opencv-python-headless 4."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import formulas
import numpy as np
from case_files import Array, Shape, inputs_of, layer, run_opencv, write_case

IMAGE = (2, 3, 4, 5)


def uniform(low: float, high: float, *shape: int) -> Array:
    return np.random.default_rng(zlib.crc32(str((low, high, shape)).encode())).uniform(low, high, shape)


def case(
    name: str,
    layers: str,
    inputs: dict[str, Shape | Array],
    formula: Callable[..., Array],
    params: dict[str, Shape | Array] | None = None,
    gradients: Sequence[str] = ("x",),
    opencv: bool = False,
    phase: str = "TEST",
) -> None:
    """The formula takes the inputs and the parameters. It gives the top `y`, or blobs and `param_after/` blobs by name."""
    random = np.random.default_rng(zlib.crc32(name.encode()))

    def draw(shape: Shape | Array) -> Array:
        return np.asarray(random.normal(size=shape) if isinstance(shape, tuple) else shape, np.float32)

    given, weights = ({key: draw(shape) for key, shape in shapes.items()} for shapes in (inputs, params or {}))
    operands = {key: values.astype(np.float64) for key, values in (given | weights).items()}

    def evaluate() -> dict[str, Array]:
        result = formula(*operands.values())
        return result if isinstance(result, dict) else {"y": np.array(result)}

    definition, results = inputs_of(given) + layers, evaluate()
    tensors = {f"input/{key}": values for key, values in given.items()}
    tensors |= {key if "/" in key else f"output/{key}": values for key, values in results.items()}
    if opencv:
        theirs = run_opencv(definition, given, weights).reshape(-1, *results["y"].shape[1:])
        np.testing.assert_allclose(theirs, results["y"], rtol=1e-4, atol=1e-4, err_msg=name)
    top_diff = draw(results["y"].shape) if results["y"].ndim else 1
    if gradients and results["y"].ndim:
        tensors["top_diff/y"] = top_diff
    for key in gradients:
        values, gradient = operands[key], np.zeros(operands[key].shape)
        for place in np.ndindex(values.shape):
            original = values[place]
            for step in 1e-6, -1e-6:
                values[place] = original + step
                gradient[place] += (evaluate()["y"] * top_diff).sum() / (2 * step)
            values[place] = original
        tensors[f"{'input' if key in given else 'param'}_diff/{key}"] = gradient
    write_case(name, definition, tensors, weights, ["NumPy"] + ["OpenCV " + cv2.__version__] * opencv, phase)


def normalisation_cases() -> None:
    channels, axes, learned = (1, 3, 1, 1), (0, 2, 3), ("x", "y/0", "y/1")
    two: dict[str, Shape | Array] = {"y/0": channels, "y/1": channels}
    four = two | {"y/2": channels, "y/3": uniform(0.5, 2, *channels)}

    def stored(x: Array, *blobs: Array) -> Array:
        scale, shift, mean, variance = (blob.reshape(channels) for blob in blobs)
        return (x - mean) / np.sqrt(variance + 0.01) * scale + shift

    def running(x: Array, scale: Array, shift: Array, *old: Array) -> dict[str, Array]:
        new = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        return {"y": stored(x, scale, shift, *new)} | {f"param_after/y/{2 + at}": 0.8 * old[at] + 0.2 * new[at] for at in (0, 1)}

    def learning(x: Array, scale: Array, shift: Array) -> dict[str, Array]:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        return {"y": (x - mean) / np.sqrt(variance + 1e-9) * scale + shift, "mean": mean, "variance": variance}

    def bn(settings: str, tops: str = "y") -> str:
        return layer("BN", "x", f"bn_param {{ {settings} }}", tops)

    case("bn_segnet_inference", bn("bn_mode: INFERENCE"), {"x": IMAGE}, lambda x, scale, shift: x * scale + shift, two, learned)
    case("bn_segnet_learning", bn("scale_filler { value: 1 }", "y mean variance"), {"x": IMAGE}, learning, two, learned)
    case("bn_pspnet_frozen", bn("frozen: true eps: 0.01"), {"x": IMAGE}, stored, four, phase="TRAIN")
    case("bn_pspnet_training", bn("momentum: 0.8 eps: 0.01"), {"x": IMAGE}, running, four, learned, phase="TRAIN")
    flat = {f"y/{index}": uniform(0.5, 2 + index, 1, 3) for index in range(4)}
    case("bn_tsn_blobs_of_two_axes", bn("eps: 0.01"), {"x": IMAGE}, stored, flat)

    l1, l2 = (layer("Normalize", "x", f'normalize_param {{ normalize_type: "{kind}" }}') for kind in ("L1", "L2"))
    case("normalize_type_l1", l1, {"x": IMAGE}, lambda x: x / (abs(x).sum(1, keepdims=True) + 1e-6))
    case("normalize_type_l2", l2, {"x": (3, 7)}, lambda x: (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6))[..., None, None])


def proposal_cases() -> None:
    def bottoms(anchors: int, offsets: int = 4) -> dict[str, Shape | Array]:
        scores, shifts = uniform(0, 1, 1, 2 * anchors, 5, 7), uniform(-0.6, 0.6, 1, offsets * anchors, 5, 7)
        return {"probabilities": scores, "offsets": shifts, "im_info": np.array([[75, 110, 1.5]])}

    def python(module: str, settings: str) -> str:
        script = f'python_param {{ module: "{module}" layer: "ProposalLayer" param_str: "{settings}" }}'
        return layer("Python", "probabilities offsets im_info", script, "y scores")

    def formula(*settings: Any, score_axes: slice | int = slice(1, 2)) -> Callable[..., Array]:
        def tops(scores: Array, offsets: Array, info: Array) -> dict[str, Array]:
            rows = formulas.proposals(scores, offsets, info, *settings)
            return {"y": rows[:, [0, 2, 3, 4, 5]], "scores": rows[:, score_axes]}

        return tops

    settings = "ratio: [0.5, 1, 2] scale: [2, 4] feat_stride: 16 base_size: 16 pre_nms_topn: 80 post_nms_topn: 20 nms_thresh: 0.6"
    native = layer("Proposal", "probabilities offsets im_info", f"proposal_param {{ {settings} min_size: 0 }}", "y scores")
    unfiltered = formula(16, [0.5, 1, 2], [2, 4], 0, [80, 20], 0.6, score_axes=1)
    case("proposal", native, bottoms(6), unfiltered, gradients=(), opencv=True)
    usual = formula(16, [0.5, 1, 2], [8, 16, 32], 16, [6000, 300], 0.7)
    case("proposal_in_python", python("rpn.proposal_layer", "'feat_stride': 16"), bottoms(9), usual, gradients=())
    small = python("rpn.proposal_layer", "'feat_stride': 16 \\n'scales': !!python/tuple [1, 2]")
    case("proposal_in_python_small_boxes", small, bottoms(6), formula(16, [0.5, 1, 2], [1, 2], 16, [6000, 300], 0.7), gradients=())
    ssh = python("SSH.layers.proposal_layer", "{'feat_stride': 8,'scales': [1,2], 'ratios':[1,]}")
    case("proposal_of_ssh", ssh, bottoms(2), formula(8, [1], [1, 2], 0, [1000, 1000], 1), gradients=())
    ctpn = python("layers.text_proposal_layer", "'feat_stride': 16")
    case("proposal_of_ctpn", ctpn, bottoms(10, 2), formulas.text_proposals, gradients=())

    def psroi(name: str, shape: Shape, outputs: int, bins: int, scale: float, regions: list[list[float]], opencv: bool) -> None:
        layers = layer(
            "PSROIPooling", "x rois", f"psroi_pooling_param {{ output_dim: {outputs} group_size: {bins} spatial_scale: {scale} }}"
        )
        inputs = {"x": shape, "rois": np.array(regions)}
        case(
            f"psroi_pooling_{name}", layers, inputs, lambda x, rois: formulas.psroi_pool(x, rois, outputs, bins, scale), opencv=opencv
        )

    psroi("as_in_rfcn", (1, 18, 5, 6), 2, 3, 0.0625, [[0, 10, 20, 70, 66], [0, 33.5, 7.9, 90.2, 60], [0, 0, 0, 92, 76]], True)
    psroi(
        "beyond_the_images",
        (2, 4, 6, 5),
        1,
        2,
        0.5,
        [[1, -6.5, -4, 6, 8], [0, 8, 6, 30, 20], [1, 40, 40, 50, 50], [1, 8, 8, 2, 2]],
        False,
    )


def box_cases() -> None:
    settings = "num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: [10, 14, 23, 27, 37, 58, 81, 42] anchors_scale: [32, 16]"
    layers = layer("Yolov3DetectionOutput", "coarse fine", f"yolov3_detection_output_param {{ {settings} mask: [2, 3, 0, 1] }}")
    anchors = np.array([[[37, 58], [81, 42]], [[10, 14], [23, 27]]])
    maps: dict[str, Shape | Array] = {"coarse": (1, 16, 2, 3), "fine": (1, 16, 4, 6)}
    case("yolov3", layers, maps, lambda *maps: formulas.yolo(maps, list(anchors), [32, 16], 0.3, 0.45), gradients=())
    case("reorg", layer("Reorg", "x", "reorg_param { stride: 2 }"), {"x": (2, 8, 4, 6)}, lambda x: formulas.reorg(x, 2), opencv=True)

    def detection(name: str, settings: str, offsets: int, more: dict[str, Shape | Array]) -> None:
        corners = uniform(0, 0.6, 20, 2)
        priors = np.stack([np.hstack([corners, corners + uniform(0.2, 0.5, 20, 2)]), np.tile([0.1, 0.15, 0.2, 0.25], (20, 1))])
        inputs = {"loc": (2, 20 * offsets), "conf": uniform(0, 1, 2, 60), "priors": priors.reshape(1, 2, -1)} | more
        settings += " num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.3 nms_param { nms_threshold: 0.45 }"
        layers = layer("DetectionOutput", " ".join(inputs), f"detection_output_param {{ {settings} }}")
        case(f"detection_{name}", layers, inputs, formulas.detections, gradients=())

    detection("as_in_refinedet", "objectness_score: 0.4", 4, {"objectness": uniform(0, 1, 2, 40), "first": (2, 80)})
    detection("with_objectness", "objectness_score: 0.4", 4, {"objectness": uniform(0, 1, 2, 40)})
    detection("of_quadrilaterals", "use_polygon: true", 12, {})

    def priors(settings: str, top: str = "y") -> str:
        return layer("PriorBox", "x image", f"prior_box_param {{ {settings} clip: false step: 32 }}", top)

    def boxes(*each: Sequence[float]) -> Array:
        return formulas.prior_boxes([2, 3], [16, 24], 32, each)

    inputs: dict[str, Shape | Array] = {"x": (1, 1, 2, 3), "image": (1, 1, 16, 24)}
    sizes = [(16, 16), (32, 32), (32, 8), (8, 32)]
    denser = priors("min_size: 16 max_size: 64 aspect_ratio: 4 denser_prior_boxes: true")
    case("prior_box_denser", denser, inputs, lambda *_: boxes(*[(0, down, *size) for size in sizes for down in (0, 16)]), gradients=())
    tiles = [(8 * x, 8 * y, 31, 31) for y in range(-2, 2) for x in range(-2, 2)]
    tiles += [(16 * x, 16 * y, 63, 63) for y in (-1, 0) for x in (-1, 0)]
    heads = layer("Convolution", "x", "convolution_param { num_output: 84 kernel_size: 1 }", "loc")
    heads += priors("min_size: [32, 64, 128]") + priors("min_size: 256", "large")
    tops = {"y": boxes(*tiles, (0, 0, 127, 127)), "large": boxes((0, 0, 255, 255))}
    case("prior_box_as_in_faceboxes", heads, inputs, lambda *_: tops, gradients=())


def segmentation_cases() -> None:
    def crop(name: str, kind: str, pad: int, settings: str, offset: int) -> None:
        layers = layer("Convolution", "x", f"convolution_param {{ num_output: 1 kernel_size: 3 pad: {pad} bias_term: false }}", "a")
        layers += layer("Pooling", "a", "pooling_param { kernel_size: 2 stride: 2 }", "b")
        layers += layer("Deconvolution", "b", "convolution_param { num_output: 1 kernel_size: 4 stride: 2 bias_term: false }", "c")

        def formula(x: Array, first: Array, second: Array) -> Array:
            pooled = formulas.pool(formulas.convolve(x, first, [1, 1], [pad, pad]), [2, 2], [2, 2], "max")
            spread = np.kron(pooled, [[1, 0], [0, 0]])[..., :-1, :-1]
            return formulas.convolve(spread, second[..., ::-1, ::-1], [1, 1], [3, 3])[..., offset : offset + 6, offset : offset + 8]

        params: dict[str, Shape | Array] = {"a/0": (1, 2, 3, 3), "c/0": (1, 1, 4, 4)}
        case(name, layers + layer(kind, "c x", settings), {"x": (1, 2, 6, 8)}, formula, params)

    # The convolution moves the image by its padding less 1, and the deconvolution by 1 more.
    crop("auto_crop", "AutoCrop", 1, "", 1)
    crop("crop_as_in_hed", "Crop", 5, "", 5)
    crop("crop_without_a_margin", "Crop", 2, "", 0)
    crop("crop_at_a_stated_zero", "Crop", 5, "crop_param { offset: 0 }", 0)

    images = uniform(0, 12, 2, 3, 5, 6).astype(np.float32)
    filters = [formulas.mean_field_filters(image, 4.3, 6.1, 1.7) for image in images]
    settings = "multi_stage_meanfield_param { num_iterations: 3 theta_alpha: 4.3 theta_beta: 6.1 theta_gamma: 1.7 }"
    matrices: dict[str, Shape | Array] = {f"y/{index}": (1, 1, 3, 3) for index in range(3)}
    case(
        "mean_field",
        layer("MultiStageMeanfield", "x start image", settings),
        {"x": (2, 3, 5, 6), "start": (2, 3, 5, 6), "image": images},
        lambda x, start, _, *weights: np.array([formulas.mean_field(x[at], start[at], filters[at], weights, 3) for at in (0, 1)]),
        matrices,
        ("x", "start", *matrices),
    )


def video_cases() -> None:
    settings = "convolution_param { num_output: 3 kernel_size: 3 kernel_depth: 2 pad: 1 stride: 2 temporal_pad: 1 }"
    case(
        "convolution_3d",
        layer("Convolution3D", "x", settings),
        {"x": (2, 2, 3, 4, 5)},
        lambda x, filters, bias: formulas.convolve(x, filters, [1, 2, 2], [1, 1, 1]) + bias.reshape(-1, 1, 1, 1),
        {"y/0": (3, 2, 2, 3, 3), "y/1": (3,)},
        ("x", "y/0", "y/1"),
    )

    def pool(method: str, function: str) -> None:
        layers = layer(
            "Pooling3D", "x", f"pooling_param {{ pool: {method} kernel_size: 2 stride: 2 kernel_depth: 3 temporal_stride: 2 }}"
        )
        case(f"pooling_3d_{function}", layers, {"x": (2, 2, 4, 5, 4)}, lambda x: formulas.pool(x, [3, 2, 2], [2, 2, 2], function))

    pool("MAX", "max")
    pool("AVE", "mean")


def text_cases() -> None:
    case("flip", layer("Flip"), {"x": IMAGE}, lambda x: x[..., ::-1])
    case("flip_both", layer("Flip", "x", "flip_param { flip_height: true }"), {"x": IMAGE}, lambda x: x[..., ::-1, ::-1])
    case("reverse", layer("Reverse"), {"x": (4, 2, 3)}, lambda x: x[::-1])
    case(
        "transpose", layer("Transpose", "x", "transpose_param { dim: [3, 2, 0, 1] }"), {"x": IMAGE}, lambda x: x.transpose(3, 2, 0, 1)
    )
    weights: dict[str, Shape | Array] = {"y/0": (12, 5), "y/1": (12, 3), "y/2": (12,)}
    layers = layer("Lstm", "x", "lstm_param { num_output: 3 }")
    case("lstm_without_indicators", layers, {"x": (4, 2, 5)}, formulas.lstm, weights, ("x", *weights))

    blobs: list[Shape | Array] = [(2, 3, 3, 3), (2, 5, 3, 3), *[(1, 3, 1, 1), (1, 5, 1, 1)] * 3]
    blobs += [uniform(1, 3, 1, 3, 1, 1), uniform(1, 3, 1, 5, 1, 1), np.array([1.6])]
    weights = {f"y/{index}": blob for index, blob in enumerate(blobs)}
    layers = layer("DenseBlock", "x", "denseblock_param { numTransition: 2 growthRate: 2 }")
    case("dense_block", layers, {"x": IMAGE}, formulas.dense_block, weights, ("x", *list(weights)[:6]))

    case("ctc_decoder", layer("CTCGreedyDecoder"), {"x": (12, 3, 3)}, lambda x: formulas.ctc_decode(x, 0, True), gradients=())
    layers = layer("CTCGreedyDecoder", "x", "ctc_decoder_param { blank_index: -1 ctc_merge_repeated: false }")
    case("ctc_decoder_last_blank", layers, {"x": (12, 3, 3)}, lambda x: formulas.ctc_decode(x, 2, False), gradients=())


def flow_cases() -> None:
    case("channel_norm", layer("ChannelNorm"), {"x": IMAGE}, lambda x: np.linalg.norm(x, axis=1, keepdims=True))
    case("eltwise_of_one_bottom", layer("Eltwise", "x", "eltwise_param { coeff: 20 }"), {"x": IMAGE}, lambda x: 20 * x)
    case("neg_square", layer("NegSquare"), {"x": IMAGE}, lambda x: -x * x)
    case("exp_max", layer("ExpMax"), {"x": IMAGE}, lambda x: np.exp(x - x.max(1, keepdims=True)))
    case("grid", layer("Grid"), {"x": IMAGE}, lambda _: np.array([np.meshgrid(range(5), range(4))] * 2), gradients=())
    places = {"x": IMAGE, "places": uniform(-1.5, 5.5, 2, 2, 4, 5)}
    case("warp", layer("Warp", "x places"), places, lambda x, places: formulas.warp(x, places, False), gradients=list(places))
    flow: dict[str, Shape | Array] = {"x": IMAGE, "flow": (2, 2, 4, 5)}
    case(
        "flow_warp", layer("FlowWarp", "x flow"), flow, lambda x, flow: formulas.warp(x, flow, True), gradients=list(flow), opencv=True
    )

    def correlation(name: str, *numbers: int, opencv: bool = True) -> None:
        names = "pad", "kernel_size", "max_displacement", "stride_1", "stride_2"
        layers = layer(
            "Correlation", "x other", f"correlation_param {{ {' '.join(f'{key}: {n}' for key, n in zip(names, numbers))} }}"
        )
        pair: dict[str, Shape | Array] = {"x": (1, 3, 6, 7), "other": (1, 3, 6, 7)}
        case(f"correlation_{name}", layers, pair, lambda a, b: formulas.correlate(a, b, *numbers), gradients=list(pair), opencv=opencv)

    correlation("as_in_flownet", 2, 1, 2, 1, 2)
    correlation("strided", 2, 1, 2, 2, 1)
    correlation("of_patches", 0, 3, 1, 1, 1, opencv=False)

    def resample(name: str, height: int, width: int, kind: str, antialias: bool = True, opencv: bool = False) -> None:
        settings = f"resample_param {{ height: {height} width: {width} type: {kind} antialias: {str(antialias).lower()} }}"
        layers = layer("Resample", "x", settings)
        case(
            f"resample_{name}",
            layers,
            {"x": (1, 2, 6, 8)},
            lambda x: formulas.resample(x, height, width, kind, antialias),
            opencv=opencv,
        )

    resample("nearest", 12, 16, "NEAREST", opencv=True)
    # OpenCV interpolates without the shift of half a pixel.
    resample("linear", 12, 16, "LINEAR")
    resample("smaller", 4, 3, "LINEAR")
    resample("aliased", 3, 4, "LINEAR", False)
    resample("cubic", 9, 11, "CUBIC")
    like: dict[str, Shape | Array] = {"x": (2, 2, 9, 12), "like": (2, 1, 4, 5)}
    case("downsample", layer("Downsample", "x like"), like, lambda x, _: formulas.resample(x, 4, 5, "Downsample"))


def loss_cases() -> None:
    def smooth(sigma: float) -> Callable[..., Array]:
        def loss(x: Array, target: Array, inside: Array = 1, outside: Array = 1) -> Array:
            size = abs(inside * (x - target))
            return (outside * np.where(size < sigma**-2, (sigma * size) ** 2 / 2, size - sigma**-2 / 2)).sum() / len(x)

        return loss

    pair: dict[str, Shape | Array] = {"x": (5, 4), "target": (5, 4)}
    case("smooth_l1_loss", layer("SmoothL1Loss", "x target"), pair, smooth(1), gradients=list(pair))
    layers = layer("SmoothL1Loss", "x target inside outside", "smooth_l1_loss_param { sigma: 1.5 }")
    case("smooth_l1_loss_weighted", layers, pair | {"inside": (5, 4), "outside": (5, 4)}, smooth(1.5), gradients=list(pair))

    def weighted(x: Array, labels: Array) -> Array:
        counted = [(item, int(labels[item, 0, y, at]), y, at) for item, _, y, at in np.argwhere(labels != 3)]
        return np.mean([-np.log(formulas.softmax(x, 1)[place]) * [0.5, 2, 1.25][place[1]] for place in counted])

    settings = "loss_param { ignore_label: 3 weight_by_label_freqs: true class_weighting: [0.5, 2, 1.25] }"
    case(
        "class_weights",
        layer("SoftmaxWithLoss", "x labels", settings),
        {"x": IMAGE, "labels": uniform(0, 4, 2, 1, 4, 5) // 1},
        weighted,
    )


if __name__ == "__main__":
    normalisation_cases()
    proposal_cases()
    box_cases()
    segmentation_cases()
    video_cases()
    text_cases()
    flow_cases()
    loss_cases()
