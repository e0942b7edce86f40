"""The definitions of SSD300 and of a small SSD, written from the paper's figures."""

from __future__ import annotations

from dataclasses import dataclass

DISTORTION = """distort_param { brightness_prob: 0.5 brightness_delta: 32 contrast_prob: 0.5 contrast_lower: 0.5 contrast_upper: 1.5
    hue_prob: 0.5 hue_delta: 18 saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5 }"""
ALL_METHODS = "interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4]"


@dataclass(frozen=True)
class Map:
    """A blob that predicts boxes."""

    blob: str
    sizes: tuple[float, float]
    ratios: list[int]


def layer(kind: str, bottoms: str, top: str, settings: str = "", name: str = "") -> str:
    blobs = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
    return f'layer {{ name: "{name or top}" type: "{kind}" {blobs}top: "{top}" {settings} }}\n'


def convolution(bottom: str, top: str, filters: int, window: str = "kernel_size: 3 pad: 1", filler: str = "msra") -> str:
    settings = f'convolution_param {{ num_output: {filters} {window} weight_filler {{ type: "{filler}" }} }}'
    return layer("Convolution", bottom, top, settings)


def relu(blob: str) -> str:
    return layer("ReLU", blob, blob, name=f"{blob}_relu")


def samplers(least_scale: float, overlaps: list[float]) -> str:
    part = f"sampler {{ min_scale: {least_scale} min_aspect_ratio: 0.5 max_aspect_ratio: 2 }} max_sample: 1 max_trials: 50"
    parts = [f"batch_sampler {{ {part} sample_constraint {{ min_jaccard_overlap: {overlap} }} }}" for overlap in overlaps]
    return " ".join(["batch_sampler { max_sample: 1 max_trials: 1 }", *parts])


def data(phase: str, source: str, batch: int, transform: str, sampling: str = "") -> str:
    settings = f"""top: "label" include {{ phase: {phase} }} data_param {{ source: "{source}" batch_size: {batch} }}
        transform_param {{ {transform} }} annotated_data_param {{ {sampling} }}"""
    return layer("AnnotatedData", "", "data", settings)


def heads(maps: list[Map], classes: int) -> str:
    """From the maps to the loss, and in tests to the judged detections."""
    text = ""
    for own in maps:
        for kind, each in ("loc", 4), ("conf", classes):
            name = f"{own.blob}_{kind}"
            text += convolution(own.blob, name, each * (2 + 2 * len(own.ratios)), filler="xavier")
            text += layer("Permute", name, f"{name}_perm", "permute_param { order: [0, 2, 3, 1] }")
            text += layer("Flatten", f"{name}_perm", f"{name}_flat")
        boxes = f"min_size: {own.sizes[0]} max_size: {own.sizes[1]} aspect_ratio: {own.ratios} clip: false"
        boxes += " variance: [0.1, 0.1, 0.2, 0.2]"
        text += layer("PriorBox", f"{own.blob} data", f"{own.blob}_priors", f"prior_box_param {{ {boxes} }}")
    for top, ending, axis in ("loc", "loc_flat", 1), ("conf", "conf_flat", 1), ("priors", "priors", 2):
        text += layer("Concat", " ".join(f"{own.blob}_{ending}" for own in maps), top, f"concat_param {{ axis: {axis} }}")
    coding, in_tests = f"num_classes: {classes} code_type: CENTER_SIZE", "include { phase: TEST }"
    selection = "nms_param { nms_threshold: 0.45 top_k: 400 } keep_top_k: 200 confidence_threshold: 0.01"
    loss = f"include {{ phase: TRAIN }} propagate_down: [true, true, false, false] multibox_loss_param {{ {coding} }}"
    return "".join([
        text,
        layer("MultiBoxLoss", "loc conf priors label", "loss", loss),
        layer("Reshape", "conf", "rows", f"{in_tests} reshape_param {{ shape {{ dim: [0, -1, {classes}] }} }}"),
        layer("Softmax", "rows", "prob", f"{in_tests} softmax_param {{ axis: 2 }}"),
        layer("Flatten", "prob", "prob_flat", in_tests),
        layer("DetectionOutput", "loc prob_flat priors", "found", f"{in_tests} detection_output_param {{ {coding} {selection} }}"),
        layer("DetectionEvaluate", "found label", "mAP", f"{in_tests} detection_evaluate_param {{ num_classes: {classes} }}"),
    ])  # fmt: skip


def ssd300(source: str, batch: int, augments: bool) -> str:
    """On VGG-16, for VOC's 21 classes: 8732 boxes."""
    transform = "scale: 0.017 mirror: true mean_value: [104, 117, 123]"
    if augments:
        transform += f""" resize_param {{ height: 300 width: 300 {ALL_METHODS} }} emit_constraint {{ emit_type: CENTER }} {DISTORTION}
            expand_param {{ prob: 0.5 max_expand_ratio: 4 }}"""
    text = data("TRAIN", source, batch, transform, samplers(0.3, [0.1, 0.3, 0.5, 0.7, 0.9, 0]) if augments else "")
    blob = "data"
    for block, (filters, count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for top in (f"conv{block}_{index + 1}" for index in range(count)):
            text, blob = text + convolution(blob, top, filters) + relu(top), top
        window = "kernel_size: 2 stride: 2" if block < 5 else "kernel_size: 3 pad: 1"
        text, blob = text + layer("Pooling", blob, f"pool{block}", f"pooling_param {{ {window} }}"), f"pool{block}"
    halving = "kernel_size: 3 pad: 1 stride: 2"
    extras = [("fc6", 1024, "kernel_size: 3 pad: 6 dilation: 6"), ("fc7", 1024, "kernel_size: 1")]
    for block, (filters, window) in enumerate([(512, halving), (256, halving), (256, "kernel_size: 3"), (256, "kernel_size: 3")], 6):
        extras += [(f"conv{block}_1", filters // 2, "kernel_size: 1"), (f"conv{block}_2", filters, window)]
    for top, filters, window in extras:
        text, blob = text + convolution(blob, top, filters, window) + relu(top), top
    settings = "norm_param { across_spatial: false channel_shared: false scale_filler { value: 20 } }"
    text += layer("Normalize", "conv4_3", "norm", settings)
    blobs, sizes = ["norm", "fc7", "conv6_2", "conv7_2", "conv8_2", "conv9_2"], [30, 60, 111, 162, 213, 264, 315]
    return text + heads([Map(blob, (sizes[at], sizes[at + 1]), [2, 3] if 1 <= at <= 3 else [2]) for at, blob in enumerate(blobs)], 21)


def small_ssd(training: str, test: str, side: int, test_batch: int) -> str:
    """For ten classes in gray images, with maps at an eighth and a sixteenth of their side."""
    plain = f"scale: 0.0078 mean_value: 32 resize_param {{ height: {side} width: {side} }}"
    augmented = f"{plain} mirror: true emit_constraint {{ }} expand_param {{ prob: 0.3 max_expand_ratio: 1.3 }}"
    text, blob = data("TRAIN", training, 32, augmented, samplers(0.7, [0.1])) + data("TEST", test, test_batch, plain), "data"
    for index, (filters, stride) in enumerate([(16, 2), (32, 1), (48, 2), (48, 1), (64, 2), (64, 1), (96, 2), (96, 1)], 1):
        top = f"conv{index}"
        text += convolution(blob, top, filters, f"kernel_size: 3 pad: 1 stride: {stride} bias_term: false")
        text += layer("BatchNorm", top, top, "batch_norm_param { moving_average_fraction: 0.95 }", f"{top}_norm")
        text, blob = text + layer("Scale", top, top, "scale_param { bias_term: true }", f"{top}_scale") + relu(top), top
    return text + heads([Map("conv6", (22, 34), [2]), Map("conv8", (34, 52), [2])], 11)
