"""Checks inside Paddle's static programs.

`tracing` takes notes while Paddle builds a program. `rewriting` puts checks into a copy of it, with `lowering`'s ops.
`to_static`, `executor` and `predictor` run that copy in place of the original, and `records` reads what it found.
The original is never changed, so a saved model holds nothing of ours.
"""

from __future__ import annotations

from safeops._core.runtime.installation import attempt


def install() -> None:
    from safeops._backends.paddle.static import calls, declared, ir, legacy, predictor

    modules = {calls: "to_static", legacy: "to_static", predictor: "predictor"}
    if ir.IS_SUPPORTED:
        from safeops._backends.paddle.static import executor, to_static, tracing

        modules.update({tracing: "to_static", to_static: "to_static", executor: "Executor"})
    for module, name in {**modules, declared: "to_static"}.items():
        with attempt("paddle", [name]):
            module.install()
