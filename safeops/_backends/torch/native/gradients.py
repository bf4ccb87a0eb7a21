"""Have the library read the host's small gradients, all in one call."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Sequence

from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.native.keeper import KEEPER


def in_doubt(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    """Those that the library did not find to be finite. It reads only what is plain, small and on the host."""
    if KEEPER.library is None:
        return gradients
    with internals.no_subclasses():
        addresses = array.array("Q", map(internals.address_of, gradients))
    cleared = (ctypes.c_bool * len(addresses))()
    KEEPER.library.clear_gradients(len(addresses), addresses.buffer_info()[0], cleared)
    return [gradient for gradient, is_finite in zip(gradients, bytes(cleared)) if not is_finite]
