"""The path by which the first release's pickles of decorated objects name these classes."""

from safeops._decorators.wrapping import _BoundMethod, _Wrapped

__all__ = ["_BoundMethod", "_Wrapped"]
