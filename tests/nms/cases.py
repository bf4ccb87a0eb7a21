"""Seeded inputs that aim at the places where an NMS can differ from torchvision's."""

import math
from typing import NamedTuple, Optional

import numpy as np

# 0.3 rounds up to float32 and 0.7 rounds down; the fractions are IoUs that whole-number boxes hit exactly.
THRESHOLDS = [0.5, 0.3, 0.7, 0.45, 1 / 3, 0.25, 0.2, 0.1, 0.9, 0.01, 0.0, 1e-6, 1e-300, 1 - 1e-9]
ODD_THRESHOLDS = [-0.0, -1e-300, -0.5, -math.inf, 1.0, 2.0, 1e300, math.inf, math.nan]
CLASS_IDS = np.array([0, 1, -1, 256, 2**32, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)])
# Around the lengths of a vector, and the count at which the kernel starts to use its grid.
COUNTS = [0, 1, 2, 3, 4, 5, 9, 40, 255, 256, 257, 400, 900]


class Case(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    threshold: float
    classes: Optional[np.ndarray]


def from_corners(corners, sides):
    return np.hstack([corners, corners + sides])


def clustered(rng, count, dtype):
    objects = rng.integers(0, count // 8 + 1, count)
    corners, sides = rng.uniform(-300, 300, (count + 1, 2)), rng.lognormal(3, 1, (count + 1, 2))
    jitter = rng.normal(0, 0.15, (2, count, 2))
    return from_corners(corners[objects] + jitter[0] * sides[objects], sides[objects] * np.exp(jitter[1]))


def whole_numbers(rng, count, dtype):
    """Duplicates, shared edges, and IoUs that equal the threshold."""
    return from_corners(rng.integers(0, math.isqrt(count) + 2, (count, 2)), rng.integers(1, 11, (count, 2)))


def empty_and_inverted(rng, count, dtype):
    return from_corners(rng.integers(0, 12, (count, 2)), rng.integers(-3, 5, (count, 2)))


def not_finite(rng, count, dtype):
    boxes, limits = clustered(rng, count, dtype), np.finfo(dtype)
    odd = rng.random(boxes.shape) < 0.1
    boxes[odd] = rng.choice([np.nan, np.inf, -np.inf, limits.max, -limits.max, limits.tiny], odd.sum())
    return boxes


def all_sizes(rng, count, dtype):
    """Huge boxes among small ones, and strays far outside the scene."""
    corners = rng.standard_cauchy((count, 2)) * 10
    return from_corners(corners, np.exp(rng.uniform(-1, 7, (count, 2))))


def underflowing(rng, count, dtype):
    """Areas of a few subnormal steps, where a computed IoU is far from the true one."""
    limits = np.finfo(dtype)
    return clustered(rng, count, dtype) * math.sqrt(limits.tiny) * math.sqrt(limits.eps) / 20


def overflowing(rng, count, dtype):
    return clustered(rng, count, dtype) * math.sqrt(np.finfo(dtype).max) / 30


def far_from_origin(rng, count, dtype):
    """Sides of a few steps of the floating-point format."""
    return whole_numbers(rng, count, dtype) + 1 / float(np.finfo(dtype).eps)


def in_a_line(rng, count, dtype):
    boxes = clustered(rng, count, dtype)
    boxes[:, rng.integers(2) :: 2] = 0, 10
    return boxes


FAMILIES = [
    clustered,
    whole_numbers,
    empty_and_inverted,
    not_finite,
    all_sizes,
    underflowing,
    overflowing,
    far_from_origin,
    in_a_line,
]


def random_scores(rng, count):
    choices = [
        rng.random(count),
        rng.normal(0, 5, count),
        np.ones(count),
        rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1e-42], count),
        0.5 + rng.integers(0, 9, count) * 1e-15,  # Only float64 tells these apart.
    ]
    return choices[rng.integers(len(choices))]


def cases(family, dtype, number):
    rng = np.random.default_rng([FAMILIES.index(family), np.dtype(dtype).itemsize])
    for _ in range(number):
        count = int(rng.choice(COUNTS))
        with np.errstate(all="ignore"):
            boxes, scores = family(rng, count, dtype).astype(dtype), random_scores(rng, count).astype(dtype)
        threshold = float(rng.choice(THRESHOLDS if rng.random() < 0.85 else ODD_THRESHOLDS))
        classes = rng.choice(rng.choice(CLASS_IDS, 3), count) if rng.random() < 0.3 else None
        yield Case(boxes, scores, threshold, classes)
