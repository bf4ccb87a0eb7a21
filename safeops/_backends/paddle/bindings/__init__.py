"""Which of Paddle's kernels is which op. `intercept.eager` says how the keys of each kind of table are read."""

from __future__ import annotations

import paddle

from safeops._backends.paddle.bindings import functions, indexing, layers, parts, subscripts
from safeops._backends.paddle.intercept import eager
from safeops._core.runtime.installation import attempt

_KERNELS = {**indexing.GUARDS, **layers.GUARDS}
BY_KERNEL = {name: guard for names, guard in {**_KERNELS, **parts.GUARDS}.items() for name in names.split()}
_TABLES = (_KERNELS, parts.GUARDS, functions.GUARDS)
OPS = {subscripts.INDEX.op, *(guard.op for table in _TABLES for guard in table.values())}


def install() -> None:
    eager.install(_KERNELS)
    eager.install(parts.GUARDS, legacy=False)
    eager.install_functions(functions.GUARDS)
    subscripts.install()
    with attempt("paddle", ["nms"]):
        # The kernel sees only sorted boxes, one class at a time. The function around it has the scores too.
        eager.wrap(paddle.vision.ops, "nms", _KERNELS["nms"], is_kernel=False)
