"""Keep a bad step from the weights: an optimizer runs only while no check has failed, on any rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import FLOATS
from safeops._backends.mindspore.graphs import building
from safeops._backends.mindspore.graphs.asking import GraphArguments
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.graphs.kernels import Code
from safeops._backends.mindspore.graphs.lowering import Lowering
from safeops._backends.mindspore.graphs.record import Copy, Named
from safeops._backends.mindspore.symbols import Symbol
from safeops._core.checks import rules


def is_clean(code: Code, *checked: str) -> str:
    """An expression for whether no check has failed, those in the `checked` expressions included."""
    clean = f"equal({code.use(building.active().record.count())}, {code.number(0, ms.int32)})"
    return f"after({clean}, ({', '.join(checked)},))" if checked else clean


def _vote(code: Code) -> None:
    """Count any rank's failure on every rank. All ranks run the same graph, so they all reach this collective."""
    record, size = building.active().record, ms.communication.get_group_size()
    if record.votes is None:
        record.votes = record.parameter(np.zeros(size), ms.float32)
    kept, nobody = code.use(record.votes), code.number(np.zeros(size), ms.float32)
    own = code.number(np.arange(size) == ms.communication.get_rank(), ms.float32)
    votes = code.let(f"{code.use(ops.AllReduce())}({own} * cast(negated({is_clean(code)}), float32))")
    is_first = code.spread(f"every(equal({kept}, {nobody}))", kept, (size,))
    code.lines.append(f"assign({kept}, select({is_first}, {votes}, {kept}))")
    code.lines.append(f"add_to({code.use(record.count())}, cast(some(differs({votes}, {nobody})), int32))")


def vote(arguments: GraphArguments) -> Any:
    """For a reducer, which hands this rank's gradients to the others."""
    code = Code()
    if building.active().any_policy is not None:
        _vote(code)
    return code.function("args", "True")


@dataclass
class StepGate:
    """The condition around one optimizer's step, or around another update that goes with such a step."""

    caller: Caller
    optimizer: Any = None
    is_real: bool | None = None  # False if nothing can go wrong before it, so that the code stays as it was

    def _decide(self) -> bool:
        build = building.active()
        if self.is_real is None:
            policy = build.any_policy
            always = self.optimizer is None or internals.has_peers() or self._judges_gradients()
            self.is_real = policy is not None and (always or False in build.record.counts)
        return self.is_real

    def _judges_gradients(self) -> bool:
        policy = building.active().any_policy
        return policy is not None and (policy.mode.votes or policy.settings.gradients == "finite")

    def is_open(self, arguments: GraphArguments) -> Any:
        """It is asked with the gradients, so that the compiler has met the checks that feed them."""
        build, code = building.active(), Code()
        if not self._decide():
            return _true
        if self.optimizer is not None:
            build.gated_optimizers += 1
            if self._judges_gradients():
                self._check_gradients(code, arguments)
        if internals.has_peers():
            _vote(code)
        return code.function("args", is_clean(code))

    def _check_gradients(self, code: Code, arguments: GraphArguments) -> None:
        build, gradients = building.active(), next(iter(arguments.values), ())
        if not isinstance(gradients, (tuple, list)):
            return
        pairs = zip(getattr(self.optimizer, "parameters", ()), gradients)
        dense = {f"{w.name}.grad.sum()": g for w, g in pairs if isinstance(g, Symbol) and g.dtype in FLOATS}
        if not dense:
            return
        sums = "".join(f"total(cast({arguments.paths[gradient]}, float32)), " for gradient in dense.values())
        totals = Symbol("totals", (len(dense),), ms.float32)
        stacked = code.let(f"{code.use(ops.Stack())}(({sums}))")
        lowering = Lowering(code, build.record, build.place("step", self.caller._replace(line=None)), has_int64=False)
        lowering.add([rules.gradient(totals, "gradients")], {totals: stacked})
        code.lines.append(lowering.replaced[totals])
        check = build.record.checks.pop()
        assert isinstance(check, Copy)
        build.record.checks.append(Named(check, list(dense)))

    def passed(self, arguments: GraphArguments) -> Any:
        """What the update gives. Both sides of a condition must give the same."""
        return _true_after if self._decide() else _first

    def held(self, arguments: GraphArguments) -> Any:
        record, code = building.active().record, Code()
        if record.held is None:
            record.held = record.parameter(0, ms.int32)
        code.lines.append(f"add_to({code.use(record.held)}, {code.number(1, ms.int32)})")
        return code.function("args", "True")


def _true(args: Any) -> Any:
    return True


def _first(args: Any) -> Any:
    return args[0]


def _true_after(args: Any) -> Any:
    return ops.depend(True, args[0])
