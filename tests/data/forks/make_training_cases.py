"""Writes the cases that `training_formulas.py` computes. It needs what `make_formula_cases.py` does."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial

import numpy as np
from case_files import Array, Shape, layer
from make_formula_cases import case, uniform
from training_formulas import MultiBox, anchor_targets, angular_margin, judge, proposal_targets

# Image, class, instance, corners, difficult. The third image has none, and the first two objects want the same box.
OBJECTS = np.array([[
    [[0, 1, 0, 0.12, 0.1, 0.42, 0.45, 0], [0, 2, 0, 0.15, 0.13, 0.4, 0.41, 0], [1, 2, 0, 0.5, 0.45, 0.97, 0.9, 1], [-1] * 8,
     [0, 1, 1, 0.72, 0.7, 0.79, 0.8, 0], [1, 1, 0, 0.05, 0.5, 0.5, 0.98, 0], [-1] * 8]
]])  # fmt: skip


def multibox_cases() -> None:
    centres = [(x, y, half) for y in (0.27, 0.49, 0.76) for x in (0.26, 0.52, 0.74) for half in (0.16, 0.29)]
    boxes = np.array([[x - half, y - half, x + half, y + half] for x, y, half in centres]) + uniform(-0.02, 0.02, 18, 4)
    priors = np.stack([boxes.ravel(), np.tile([0.1, 0.15, 0.2, 0.25], 18)])[None]
    for name, own in {
        "as_in_ssd": MultiBox(neg_pos_ratio=3, overlap_threshold=0.5, neg_overlap=0.5),
        "as_in_refinedet": MultiBox(),
        "logistic": MultiBox(conf_loss_type="LOGISTIC", loc_loss_type="L2", code_type="CORNER", loc_weight=2),
        "bipartite": MultiBox(match_type="BIPARTITE", code_type="CORNER_SIZE", use_difficult_gt=False, normalization="BATCH_SIZE"),
        "hard_examples": MultiBox(mining_type="HARD_EXAMPLE", num_classes=2, map_object_to_agnostic=True),
        "own_locations": MultiBox(mining_type="NONE", share_location=False, conf_loss_type="LOGISTIC", normalization="FULL"),
        "inside": MultiBox(ignore_cross_boundary_bbox=True, encode_variance_in_target=True, normalization="NONE"),
        "predicted_boxes": MultiBox(use_prior_for_matching=False, bp_inside=True),
    }.items():
        fields = {key: str(value).lower() if isinstance(value, bool) else value for key, value in asdict(own).items()}
        settings = f"loss_param {{ normalization: {fields.pop('normalization')} }} multibox_loss_param {{"
        settings += "".join(f"\n    {key}: {value}" for key, value in fields.items())
        sets = 1 if own.share_location else own.num_classes
        inputs: dict[str, Shape | Array] = {"x": (3, 72 * sets), "conf": (3, 18 * own.num_classes), "priors": priors, "label": OBJECTS}
        if "refinedet" in name:
            inputs, settings = inputs | {"objectness": uniform(0, 1, 3, 36), "first": (3, 72)}, settings + " objectness_score: 0.4"
        layers = layer("MultiBoxLoss", " ".join(inputs), settings + " }")
        case(f"multibox_loss_{name}", layers, inputs, own.loss, gradients=["x", "conf"])


def evaluation_cases() -> None:
    near = OBJECTS[0, 0][[0, 1, 2, 4, 5] * 4]
    found = np.hstack([near[:, :2], uniform(0, 1, 20, 1), near[:, 3:7] + uniform(-0.06, 0.06, 20, 4)])
    found[-1, 0], found[-2, 1] = 2, 2
    for name, counts in ("detection_evaluate", True), ("detection_evaluate_without_difficult", False):
        settings = f"detection_evaluate_param {{ num_classes: 4 evaluate_difficult_gt: {str(counts).lower()} }}"
        formula = partial(judge, classes=4, counts_difficult=counts)
        case(name, layer("DetectionEvaluate", "x label", settings), {"x": found[None, None], "label": OBJECTS}, formula, gradients=[])


def face_cases() -> None:
    labels = np.array([2, 0, 2, 1, 0, 2, 1, 1])
    inputs: dict[str, Shape | Array] = {"x": (8, 3), "label": labels}
    weights: dict[str, Shape | Array] = {"y/0": (4, 3)}
    for multiple, kind in enumerate(["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"], 1):
        settings = f"margin_inner_product_param {{ num_output: 4 type: {kind} base: 0.5 }}"
        formula = partial(angular_margin, multiple=multiple, blend=0.5)
        case(f"margin_{kind.lower()}", layer("MarginInnerProduct", "x label", settings), inputs, formula, weights, ["x", "y/0"])

    def centred(x: Array, _: Array, centres: Array) -> dict[str, Array]:
        moves = [(centre - x[labels == label]).sum(0) / (1 + (labels == label).sum()) for label, centre in enumerate(centres)]
        return {"y": np.array(((x - centres[labels]) ** 2).sum() / 2 / len(x)), "param_diff/y/0": np.array(moves)}

    case("center_loss", layer("CenterLoss", "x label", "center_loss_param { num_output: 4 }"), inputs, centred, weights)

    def lowered(x: Array, _: Array) -> Array:
        return np.where((np.arange(3) == labels[:, None]) & (x > 0.35), x - 0.35, x)

    layers = layer("LabelSpecificAdd", "x label", "label_specific_add_param { bias: -0.35 }")
    case("label_specific_add", layers, inputs, lowered, phase="TRAIN")
    layers = layer("InnerProduct", "x", "inner_product_param { num_output: 4 bias_term: false normalize: true }")
    case("inner_product_normalized", layers, {"x": (8, 3)}, lambda x, w: x @ w.T / np.linalg.norm(w, axis=1), weights, ["x", "y/0"])


def target_cases() -> None:
    objects, info = np.array([[9.0, 14, 43, 47, 2], [50, 20, 70, 62, 1], [30, 40, 90, 70, 3]]), np.array([[80.0, 100, 1]])
    # Those of the ratios 0.5 and 1 at the scales 1 and 2.
    anchors = np.array([[-3.5, 2, 18.5, 13], [-15, -4, 30, 19], [0, 0, 15, 15], [-8, -8, 23, 23]])
    python = """python_param { module: "rpn.anchor_target_layer" layer: "AnchorTargetLayer"
    param_str: "{'feat_stride': 16, 'scales': [1, 2], 'ratios': [0.5, 1]}" }"""
    layers = layer("Python", "x gt_boxes im_info", python, "y offsets inner outer")
    inputs: dict[str, Shape | Array] = {"x": (1, 8, 5, 6), "gt_boxes": objects, "im_info": info}
    case("anchor_targets", layers, inputs, lambda _, *rest: anchor_targets(anchors, 16, (5, 6), *rest), gradients=[])

    proposals = np.pad(objects[[0, 1, 2] * 6, :4] + uniform(-9, 9, 18, 4), [(0, 0), (1, 0)])
    python = """python_param { module: "rpn.proposal_target_layer" layer: "ProposalTargetLayer" param_str: "'num_classes': 4" }"""
    layers = layer("Python", "x gt_boxes", python, "y labels offsets inner outer")
    case("proposal_targets", layers, {"x": proposals, "gt_boxes": objects}, partial(proposal_targets, classes=4), gradients=[])


if __name__ == "__main__":
    multibox_cases()
    evaluation_cases()
    face_cases()
    target_cases()
