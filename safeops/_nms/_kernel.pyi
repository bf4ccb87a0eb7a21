SIMD: str

def keep(boxes: bytes, scores: bytes, threshold: float, classes: bytes, /) -> bytearray:
    """int64 indices, from float32 or float64 boxes, float64 scores, and int64 classes (or no bytes)."""
