SIMD: str

def keep(boxes: bytes, scores: bytes, threshold: float, classes: bytes, /) -> bytearray:
    """int64 indices, from float32 or float64 boxes, float64 scores, and int64 classes (or no bytes)."""

def keep_floats(boxes: bytes, scores: bytes, threshold: float, classes: bytes, /) -> bytearray | None:
    """`keep` for float32 boxes and float32 scores, or None if either holds a NaN."""
