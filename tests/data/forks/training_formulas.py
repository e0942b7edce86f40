"""What the forks' training layers compute, as loops over single boxes in double precision."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from case_files import Array


def overlap(a: Array, b: Array, border: int = 0) -> float:
    sides = np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]) + border
    areas = np.prod(a[2:4] - a[:2] + border) + np.prod(b[2:4] - b[:2] + border)
    return float(sides.prod() / (areas - sides.prod())) if (sides > 0).all() else 0.0


@dataclass
class MultiBox:
    """The fields of multibox_loss_param, and the normalisation."""

    num_classes: int = 3
    code_type: str = "CENTER_SIZE"
    loc_loss_type: str = "SMOOTH_L1"
    conf_loss_type: str = "SOFTMAX"
    match_type: str = "PER_PREDICTION"
    mining_type: str = "MAX_NEGATIVE"
    loc_weight: float = 1
    overlap_threshold: float = 0.4
    neg_overlap: float = 0.3
    neg_pos_ratio: float = 1.5
    sample_size: int = 9
    share_location: bool = True
    use_prior_for_matching: bool = True
    use_difficult_gt: bool = True
    encode_variance_in_target: bool = False
    map_object_to_agnostic: bool = False
    ignore_cross_boundary_bbox: bool = False
    bp_inside: bool = False
    normalization: str = "VALID"

    def decode(self, offsets: Array, prior: Array, variances: Array) -> Array:
        shifts, size = offsets if self.encode_variance_in_target else offsets * variances, prior[2:] - prior[:2]
        if self.code_type != "CENTER_SIZE":
            return prior + shifts * (np.tile(size, 2) if self.code_type == "CORNER_SIZE" else 1)
        centre, half = (prior[:2] + prior[2:]) / 2 + shifts[:2] * size, np.exp(shifts[2:]) * size / 2
        return np.hstack([centre - half, centre + half])

    def encode(self, box: Array, prior: Array, variances: Array) -> Array:
        size = prior[2:] - prior[:2]
        if self.code_type == "CENTER_SIZE":
            offsets = np.hstack([(box[:2] + box[2:] - prior[:2] - prior[2:]) / 2 / size, np.log((box[2:] - box[:2]) / size)])
        else:
            offsets = (box - prior) / (np.tile(size, 2) if self.code_type == "CORNER_SIZE" else 1)
        return offsets if self.encode_variance_in_target else offsets / variances

    def match(self, overlaps: Array) -> dict[int, int]:
        """Each matched box's object."""
        matches, left = {}, overlaps.copy()
        while left.size and left.max() > 1e-6:
            box, taker = map(int, np.unravel_index(left.argmax(), left.shape))
            matches[box], left[box], left[:, taker] = taker, 0, 0
        for box, own in enumerate(overlaps):
            if self.match_type == "PER_PREDICTION" and own.size and own.max() >= self.overlap_threshold:
                matches.setdefault(box, int(own.argmax()))
        return matches

    def class_loss(self, scores: Array, label: int) -> float:
        if self.conf_loss_type == "SOFTMAX":
            return float(np.log(np.exp(scores).sum()) - scores[label])
        has_target = label > 0 or self.mining_type != "NONE"
        return float(np.log1p(np.exp(scores)).sum() - scores[label] * has_target)

    def loss(self, loc: Array, conf: Array, prior_rows: Array, labels: Array, *first_stage: Array) -> float:
        given, variances = prior_rows.reshape(2, -1, 4)
        total, matched, count = 0.0, 0, len(given)
        for image in range(len(loc)):
            offsets, scores, priors = loc[image].reshape(count, -1, 4), conf[image].reshape(count, -1), given
            if first_stage:
                priors = np.array(list(map(self.decode, first_stage[1][image].reshape(-1, 4), given, variances)))
            boxes = priors if self.use_prior_for_matching else np.array(list(map(self.decode, offsets[:, 0], priors, variances)))
            objects = [row for row in labels[0, 0] if row[0] == image and (self.use_difficult_gt or not row[7])]
            outside = (boxes < 0) | (boxes > 1)
            ignored = outside.any(1) & self.ignore_cross_boundary_bbox
            overlaps = np.array([[overlap(box, row[3:7]) for row in objects] for box in boxes]) * ~ignored[:, None]
            matches = self.match(overlaps)
            losses = [self.class_loss(own, 0) for own in scores]
            for box, taker in matches.items():
                label = 1 if self.map_object_to_agnostic else int(objects[taker][1])
                goal = self.encode(objects[taker][3:7], priors[box], variances[box])
                errors = offsets[box, 0 if self.share_location else label] - goal
                errors = np.abs(errors / (variances[box] if self.encode_variance_in_target else 1)) * ~(outside[box] & self.bp_inside)
                each = np.where((errors < 1) | (self.loc_loss_type == "L2"), errors**2 / 2, errors - 0.5)
                losses[box] = self.class_loss(scores[box], label) + self.loc_weight * each.sum()
            hardest = sorted(range(count) if objects else [], key=losses.__getitem__, reverse=True)
            hardest = [box for box in hardest if not first_stage or first_stage[0][image, 2 * box + 1] >= 0.4]
            if self.mining_type == "MAX_NEGATIVE":
                apart = [box for box in hardest if overlaps[box].max() < self.neg_overlap]
                negatives = [box for box in apart if box not in matches and not ignored[box]]
                chosen = [*matches, *negatives[: int(len(matches) * self.neg_pos_ratio)]]
            else:
                chosen = hardest[: self.sample_size] if self.mining_type == "HARD_EXAMPLE" else list(range(count))
            total, matched = total + sum(losses[box] for box in chosen), matched + len(matches.keys() & chosen)
        return total / max(1, {"VALID": matched, "FULL": len(loc) * count, "BATCH_SIZE": len(loc), "NONE": 1}[self.normalization])


def judge(detections: Array, labels: Array, classes: int, counts_difficult: bool) -> Array:
    objects = [row for row in labels[0, 0] if row[0] >= 0]
    counts = [sum(row[1] == label and (counts_difficult or not row[7]) for row in objects) for label in range(classes)]
    rows, found = [[-1, label, counts[label], -1, -1] for label in range(1, classes)], set()
    for image, label, score, *box in sorted(detections[0, 0].tolist(), key=lambda row: (row[0], row[1], -row[2])):
        overlaps = [overlap(np.array(box), row[3:7]) * (row[0] == image and row[1] == label) for row in objects]
        best = int(np.argmax(overlaps))
        is_hit = overlaps[best] >= 0.5
        is_ignored, is_right = is_hit and objects[best][7] and not counts_difficult, is_hit and best not in found
        rows.append([image, label, score, *([0, 0] if is_ignored else [is_right, not is_right])])
        found |= {best} if is_hit else set()
    return np.array(rows, float)[None, None]


def angular_margin(x: Array, labels: Array, weights: Array, multiple: int, blend: float) -> Array:
    """By the paper's definition, with the angle itself."""
    scores = x @ (weights / np.linalg.norm(weights, axis=1, keepdims=True)).T
    for item, label in enumerate(labels.astype(int)):
        norm = np.linalg.norm(x[item])
        angle = multiple * np.arccos(scores[item, label] / norm)
        turns = angle // np.pi
        scores[item, label] = (norm * ((-1) ** turns * np.cos(angle) - 2 * turns) + blend * scores[item, label]) / (1 + blend)
    return scores


def regression_targets(box: Array, goal: Array) -> Array:
    own, other = box[2:4] - box[:2] + 1, goal[2:4] - goal[:2] + 1
    return np.hstack([(goal[:2] + other / 2 - box[:2] - own / 2) / own, np.log(other / own)])


def anchor_targets(anchors: Array, stride: int, size: tuple[int, int], objects: Array, info: Array) -> dict[str, Array]:
    """For so few anchors that none is left out at random."""
    placed = {(at, y, x): own + stride * np.array([x, y, x, y]) for at, own in enumerate(anchors) for y, x in np.ndindex(size)}
    inside = {place: box for place, box in placed.items() if box[:2].min() >= 0 and box[2] < info[0, 1] and box[3] < info[0, 0]}
    overlaps = np.array([[overlap(box, row, 1) for row in objects] for box in inside.values()])
    labels, offsets = np.full((len(anchors), *size), -1.0), np.zeros((len(anchors), 4, *size))
    for ((index, y, x), box), own in zip(inside.items(), overlaps, strict=True):
        labels[index, y, x] = 1 if own.max() >= 0.7 or (own == overlaps.max(0)).any() else 0 if own.max() < 0.3 else -1
        offsets[index, :, y, x] = regression_targets(box, objects[own.argmax()])
    spread = labels[:, None].repeat(4, 1).reshape(1, -1, *size)
    weights = {"inner": spread == 1, "outer": (spread >= 0) / (labels >= 0).sum()}
    return {"y": labels.reshape(1, 1, -1, size[1]), "offsets": offsets.reshape(1, -1, *size)} | weights


def proposal_targets(proposals: Array, objects: Array, classes: int) -> dict[str, Array]:
    """For so few regions that none is left out at random."""
    regions = sorted([*proposals[:, 1:], *objects[:, :4]], key=lambda box: max(overlap(box, row, 1) for row in objects) < 0.5)
    labels, offsets, weights = np.zeros(len(regions)), np.zeros((len(regions), classes, 4)), np.zeros((len(regions), classes, 4))
    for index, box in enumerate(regions):
        overlaps = np.array([overlap(box, row, 1) for row in objects])
        if overlaps.max() >= 0.5:
            goal = objects[overlaps.argmax()]
            labels[index], weights[index, int(goal[4])] = goal[4], 1
            offsets[index, int(goal[4])] = regression_targets(box, goal) / [0.1, 0.1, 0.2, 0.2]
    rows = {"offsets": offsets, "inner": weights, "outer": weights}
    rows = {key: own.reshape(len(regions), -1) for key, own in rows.items()}
    return {"y": np.pad(regions, [(0, 0), (1, 0)]), "labels": labels} | rows
