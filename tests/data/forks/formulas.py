"""What the layers of Caffe's forks compute, in plain loops over NumPy arrays."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from case_files import Array


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def convolve(x: Array, filters: Array, strides: Sequence[int], pads: Sequence[int]) -> Array:
    """With any number of spatial axes."""
    padded = np.pad(x, [(0, 0), (0, 0)] + [(pad, pad) for pad in pads])
    axes = list(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[2:], axes)
    windows = windows[(slice(None), slice(None), *(slice(None, None, stride) for stride in strides))]
    return np.moveaxis(np.tensordot(windows, filters, ([1] + [axis + len(axes) for axis in axes], [1, *axes])), -1, 1)


def pool(x: Array, kernel: Sequence[int], strides: Sequence[int], method: str) -> Array:
    """The last windows may overhang."""
    sizes = [math.ceil((size - extent) / stride) + 1 for size, extent, stride in zip(x.shape[2:], kernel, strides)]
    y = np.zeros(x.shape[:2] + tuple(sizes))
    for place in np.ndindex(*sizes):
        window = x[(..., *(slice(at * stride, at * stride + extent) for at, extent, stride in zip(place, kernel, strides)))]
        y[(..., *place)] = getattr(window, method)(tuple(range(2, x.ndim)))
    return y


def overlap(a: Array, b: Array, border: float) -> float:
    shared = np.prod(np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]) + border, 0))
    return float(shared / (np.prod(a[2:4] - a[:2] + border) + np.prod(b[2:4] - b[:2] + border) - shared))


def suppress(found: list[Array], threshold: float, border: float) -> list[Array]:
    """Each row is a label, a score and a box."""
    kept: list[Array] = []
    for row in sorted(found, key=lambda row: -row[1]):
        if all(overlap(row[2:], better[2:], border) <= threshold for better in kept):
            kept.append(row)
    return kept


def proposals(
    scores: Array,
    offsets: Array,
    info: Array,
    stride: int,
    ratios: Array,
    scales: Array,
    least: float,
    limits: Sequence[int],
    nms: float,
) -> Array:
    """Rows of 0, a score and a box."""
    widths = [round(math.sqrt(256 / ratio)) for ratio in ratios]
    sizes = [np.array([width, round(width * ratio)]) * scale for width, ratio in zip(widths, ratios) for scale in scales]
    found = []
    for y, x, index in np.ndindex(*scores.shape[2:], len(sizes)):
        own = offsets[0, 4 * index : 4 * index + 4, y, x]
        centre, size = np.array([x, y]) * stride + 8 + own[:2] * sizes[index], np.exp(own[2:]) * sizes[index]
        box = np.clip(np.hstack([centre - size / 2, centre + size / 2]), 0, info[0, [1, 0, 1, 0]] - 1)
        if min(box[2:] - box[:2] + 1) >= least * info[0, 2]:
            found.append(np.hstack([0, scores[0, len(sizes) + index, y, x], box]))
    return np.array(suppress(sorted(found, key=lambda row: -row[1])[: limits[0]], nms, 1)[: limits[1]])


def text_proposals(scores: Array, offsets: Array, info: Array) -> dict[str, Array]:
    boxes = []
    for y, x, index in np.ndindex(*scores.shape[2:], 10):
        half = [11, 16, 23, 33, 48, 68, 97, 139, 198, 283][index] // 2
        top, bottom = int(7.5 - half) + 16 * y, int(7.5 + half) + 16 * y
        shift, growth = offsets[0, 2 * index : 2 * index + 2, y, x]
        centre, height = (top + bottom) / 2 + shift * (bottom - top + 1), math.exp(growth) * (bottom - top + 1)
        boxes.append([16 * x, centre - height / 2, 16 * x + 15, centre + height / 2])
    return {"y": np.clip(boxes, 0, info[0, [1, 0, 1, 0]] - 1), "scores": scores[0, 10:].transpose(1, 2, 0).reshape(-1, 1)}


def psroi_pool(x: Array, regions: Array, outputs: int, bins: int, scale: float) -> Array:
    y = np.zeros((len(regions), outputs, bins, bins))
    for region, channel, row, column in np.ndindex(y.shape):
        corners = np.trunc(regions[region, 1:] + np.copysign(0.5, regions[region, 1:]))
        start, end = corners[:2] * scale, (corners[2:] + 1) * scale
        size, place = np.maximum(end - start, 0.1) / bins, np.array([column, row])
        (left, top), (right, bottom) = (
            np.maximum(edge, 0).astype(int) for edge in (np.floor(place * size + start), np.ceil((place + 1) * size + start))
        )
        cell = x[int(regions[region, 0]), (channel * bins + row) * bins + column, top:bottom, left:right]
        y[region, channel, row, column] = cell.mean() if cell.size else 0
    return y


def yolo(maps: Sequence[Array], anchors: Sequence[Array], strides: Sequence[int], threshold: float, nms: float) -> Array:
    found = []
    for values, sizes, stride in zip(maps, anchors, strides):
        grid, values = np.array(values.shape[:1:-1]), values.reshape(len(sizes), -1, *values.shape[2:])
        for box, label, y, x in np.ndindex(values[:, 5:].shape):
            own = values[box, :, y, x]
            centre, size = ([x, y] + sigmoid(own[:2])) / grid, np.exp(own[2:4]) * sizes[box] / (grid * stride)
            found.append(np.hstack([label + 1, sigmoid(own[4]) * sigmoid(own[5 + label]), centre - size / 2, centre + size / 2]))
    return np.pad(suppress([row for row in found if row[1] > threshold], nms, 0), [(0, 0), (1, 0)])[None, None]


def move(prior: Array, variances: Array, offsets: Array) -> Array:
    size, shifts = prior[2:] - prior[:2], offsets[:4] * variances
    centre, grown = (prior[:2] + prior[2:]) / 2 + shifts[:2] * size, np.exp(shifts[2:]) * size
    return np.hstack([centre - grown / 2, centre + grown / 2])


def detections(offsets: Array, scores: Array, priors: Array, objectness: Array = None, first: Array = None) -> Array:
    """Scores above 0.3 count, where the objectness is at least 0.4. Offsets beyond four are a quadrilateral's."""
    (boxes, variances), rows = priors.reshape(2, -1, 4), []
    for image in range(len(offsets)):
        kept, own_scores = [], scores[image].reshape(len(boxes), -1)
        for label in range(1, own_scores.shape[1]):
            found = []
            for index, own in enumerate(offsets[image].reshape(len(boxes), -1)):
                prior = boxes[index] if first is None else move(boxes[index], variances[index], first[image, 4 * index :])
                left, top, right, bottom = prior
                starts = np.array([left, top, right, top, right, bottom, left, bottom])
                points = starts + own[4:] * np.tile(variances[index, :2] * (prior[2:] - prior[:2]), 4) if len(own) > 4 else []
                if own_scores[index, label] > 0.3 and (objectness is None or objectness[image, 2 * index + 1] >= 0.4):
                    found.append(np.hstack([label, own_scores[index, label], move(prior, variances[index], own), points]))
            kept += suppress(found, 0.45, 0)
        rows += [np.hstack([image, row]) for row in sorted(kept, key=lambda row: -row[1])]
    return np.array(rows)[None, None]


def prior_boxes(grid: Sequence[int], image: Sequence[int], step: float, boxes: Sequence[Sequence[float]]) -> Array:
    """Each box of a pixel is a shift from its centre, a width and a height."""
    corners = [
        [((x + 0.5) * step + dx + side * width) / image[1], ((y + 0.5) * step + dy + side * height) / image[0]]
        for y, x in np.ndindex(*grid)
        for dx, dy, width, height in boxes
        for side in (-0.5, 0.5)
    ]
    return np.stack([np.ravel(corners), np.full(2 * len(corners), 0.1)])[None]


def lattice_filter(features: Array) -> Array:
    """The matrix of splatting, blurring and slicing on the permutohedral lattice, with rows that sum to 1."""
    count, order = len(features), features.shape[1] + 1
    basis = np.triu(np.ones((order, order - 1))) - np.eye(order, order - 1, -1) * np.arange(1, order)
    lifted = features @ (basis / np.linalg.norm(basis, axis=0)).T * order * math.sqrt(2 / 3)
    shares: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(count))
    for point, place in enumerate(lifted):
        # The lattice's points sum to zero, and their coordinates are all alike modulo the order.
        base = np.round(place / order)
        while base.sum():
            # Ties matter: a vertex of weight 0 still passes the blur on.
            base[np.argsort(base * order - place, kind="stable")[-1 if base.sum() > 0 else 0]] -= np.sign(base.sum())
        ranks = np.argsort(np.argsort(base * order - place, kind="stable"))
        vertices = np.array([base * order + step - order * (ranks >= order - step) for step in range(order)])
        weights = np.linalg.lstsq(np.vstack([vertices.T, np.ones(order)]), np.append(place, 1))[0]
        for vertex, weight in zip(vertices.astype(int), weights):
            shares[tuple(vertex)][point] += weight
    keys, splat = np.array(list(shares)), np.array(list(shares.values()))
    blurred = splat
    for direction in np.eye(order, dtype=int) * order - 1:
        adjacent = (keys[:, None] - keys[None] == direction).all(2)
        blurred = blurred + 0.5 * (adjacent | adjacent.T) @ blurred
    matrix = splat.T @ blurred
    return matrix / matrix.sum(1, keepdims=True)


def mean_field_filters(image: Array, alpha: float, beta: float, gamma: float) -> list[Array]:
    places = np.array([[x, y] for y, x in np.ndindex(image.shape[1:])])
    return [lattice_filter(places / gamma), lattice_filter(np.hstack([places / alpha, image.reshape(3, -1).T / beta]))]


def mean_field(unary: Array, scores: Array, filters: Sequence[Array], matrices: Sequence[Array], iterations: int) -> Array:
    spatial, bilateral, compatibility = (matrix[0, 0] for matrix in matrices)
    for _ in range(iterations):
        beliefs = softmax(scores, 0).reshape(len(scores), -1)
        scores = unary - (compatibility @ (spatial @ beliefs @ filters[0].T + bilateral @ beliefs @ filters[1].T)).reshape(unary.shape)
    return scores


def lstm(x: Array, weights: Array, recurrent: Array, bias: Array) -> Array:
    hidden = cell = np.zeros((x.shape[1], recurrent.shape[1]))
    outputs = []
    for step in x:
        admit, keep, emit, news = np.split(step @ weights.T + hidden @ recurrent.T + bias, 4, 1)
        cell = sigmoid(keep) * cell + sigmoid(admit) * np.tanh(news)
        hidden = sigmoid(emit) * np.tanh(cell)
        outputs.append(hidden)
    return np.array(outputs)


def dense_block(x: Array, *blobs: Array) -> Array:
    for index in range(len(blobs) // 5):
        filters, scale, shift, mean, variance = blobs[index : -1 : len(blobs) // 5]
        active = np.maximum((x - mean / blobs[-1]) / np.sqrt(variance / blobs[-1] + 1e-5) * scale + shift, 0)
        x = np.concatenate([x, convolve(active, filters, [1, 1], [1, 1])], 1)
    return x


def ctc_decode(scores: Array, blank: int, merges: bool) -> Array:
    labels = np.full(scores.shape[1::-1], -1)
    for item, path in enumerate(scores.argmax(2).T):
        kept = [label for label in ([label for label, _ in itertools.groupby(path)] if merges else path) if label != blank]
        labels[item, : len(kept)] = kept
    return labels[..., None, None]


def correlate(a: Array, b: Array, pad: int, kernel: int, reach: int, stride: int, step: int) -> Array:
    a, b = (np.pad(image, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for image in (a, b))
    rows, columns = (range(reach, size - reach - kernel + 1, stride) for size in a.shape[2:])
    shifts = range(-(reach // step) * step, reach + 1, step)

    def patch(image: Array, y: int, x: int) -> Array:
        return image[..., y : y + kernel, x : x + kernel]

    means = [
        [[(patch(a, y, x) * patch(b, y + dy, x + dx)).mean((1, 2, 3)) for x in columns] for y in rows]
        for dy in shifts
        for dx in shifts
    ]
    return np.moveaxis(means, 3, 0)


def warp(image: Array, places: Array, is_flow: bool) -> Array:
    (height, width), result = image.shape[2:], np.zeros(image.shape)
    for item, row, column in np.ndindex(len(image), height, width):
        x, y = places[item, :, row, column] + ([column, row] if is_flow else 0)
        for left, top in itertools.product([math.floor(x), math.floor(x) + 1], [math.floor(y), math.floor(y) + 1]):
            if (0 <= x < width and 0 <= y < height) if is_flow else (0 <= left < width and 0 <= top < height):
                pixel = image[item, :, min(top, height - 1), min(left, width - 1)]
                result[item, :, row, column] += (1 - abs(x - left)) * (1 - abs(y - top)) * pixel
    return result


def resample(image: Array, height: int, width: int, kind: str, antialias: bool = True) -> Array:
    """The kind is one of Resample's, or Downsample."""
    (rows, columns), result = image.shape[2:], np.zeros((*image.shape[:2], height, width))
    fy, fx = ((rows - 1) / (height - 1), (columns - 1) / (width - 1)) if kind == "Downsample" else (rows / height, columns / width)
    widens = kind == "Downsample" or (antialias and max(fy, fx) > 1)

    def kernel(distances: Array) -> Array:
        d = abs(distances)
        cubic = np.where(d <= 1, 1.5 * d**3 - 2.5 * d**2 + 1, np.where(d < 2, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2, 0))
        return cubic if kind == "CUBIC" else np.maximum(1 - d, 0)

    for row, column in np.ndindex(height, width):
        y, x = (row * fy, column * fx) if kind == "Downsample" else (row * fy + fx / 2 - 0.5, column * fx + fy / 2 - 0.5)
        if kind == "NEAREST":
            result[..., row, column] = image[..., math.floor(y + 0.5), math.floor(x + 0.5)]
            continue
        weights = np.outer(
            kernel((np.arange(rows) - y) / (fy if widens else 1)), kernel((np.arange(columns) - x) / (fx if widens else 1))
        )
        result[..., row, column] = (image * weights).sum((2, 3)) / weights.sum()
    return result


def reorg(x: Array, stride: int) -> Array:
    items, channels, height, width = x.shape
    wide, y = x.reshape(items, channels // stride**2, height * stride, width * stride), np.zeros(x.shape)
    for channel in range(channels):
        offset, source = divmod(channel, wide.shape[1])
        y[:, channel] = wide[:, source, offset // stride :: stride, offset % stride :: stride]
    return y.reshape(items, channels * stride**2, height // stride, width // stride)
