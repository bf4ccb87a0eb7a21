"""A tracker's post-process on a simulated Paddle device whose `nonzero` is wrong, as it was on Windows GPUs in 2.3.

    python examples/paddle_jde.py

It needs Paddle and a C++ compiler. On a real device, `import safeops.auto` is the only line to add.
"""

import tempfile
from pathlib import Path

import numpy as np

import safeops
from safeops.testing import _paddle

device = _paddle.simulate()  # Paddle looks for devices as it is imported

import paddle  # noqa: E402

# patches/paddle-windows-nonzero.toml and paddle-windows-nms.toml, for this device.
PATCH = f"""
summary = "nonzero returns wrong values"
framework = "paddle"
ops = ["nonzero", "masked_select", "nms"]
devices = ["{device.name}"]
remedy = "cpu"
"""


def predictions():
    """One image's anchors: x1, y1, x2, y2 and confidence."""
    random = np.random.default_rng(0)
    corners = random.uniform(0, 600, (1, 2000, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 80, corners.shape)], -1)
    return paddle.to_tensor(np.concatenate([boxes, random.uniform(0, 1, (1, 2000, 1)) ** 8], -1), "float32")


def detect(predicted):
    confident = paddle.nonzero(predicted[:, :, 4] > 0.3)
    candidates = paddle.gather_nd(predicted, confident)
    boxes, scores = candidates[:, :4].reshape([1, -1, 4]), candidates[:, 4].reshape([1, 1, -1])
    settings = {"background_label": -1, "score_threshold": 0.01, "nms_threshold": 0.4, "normalized": False}
    settings.update(nms_top_k=2000, keep_top_k=500)
    attributes = [part for pair in settings.items() for part in pair]
    detections, _, _ = paddle._legacy_C_ops.multiclass_nms3(boxes, scores, None, *attributes)
    return detections.numpy()


def attempt(expected, **defect):
    _paddle.simulate(**defect)
    try:
        found = detect(predictions())
    except (OSError, safeops.SafeOpsError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return f"{len(found)} detections, {'as on the CPU' if np.array_equal(found, expected) else 'WRONG'}"


def main():
    expected = detect(predictions())
    print(f"CPU: {len(expected)} detections")
    paddle.set_device(device.name)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "simulated-nonzero.toml").write_text(PATCH, encoding="utf-8")
        for name, defect in ("garbage", {"wrong": ["nonzero"]}), ("zeros", {"zeroed": ["nonzero"]}):
            print(f"nonzero returns {name}")
            print("  stock:      ", attempt(expected, **defect))
            safeops.enable()
            print("  checks only:", attempt(expected, **defect))
            safeops.enable(patches=folder)
            print("  with patch: ", attempt(expected, **defect))
            safeops.disable()


if __name__ == "__main__":
    main()
