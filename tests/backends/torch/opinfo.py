"""Hold safeops to torch's own operator samples. Importing them freezes backend flags, so this is a script.

Usage: python -m tests.backends.torch.opinfo DEVICE [DTYPE...]. It prints its counts and failures as JSON.
"""

import json
import os
import random
import sys
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import safeops
from safeops._core import catalog

NAMES = {
    *("__getitem__", "index_put", "gather", "take_along_dim", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce", "take", "put", "masked_scatter"),
    *("multinomial", "nonzero", "masked_select", "bernoulli", "normal", "repeat_interleave", "_segment_reduce"),
    *(
        f"nn.functional.{name}"
        for name in (
            *("embedding", "embedding_bag", "one_hot", "nll_loss", "cross_entropy", "ctc_loss"),
            *("binary_cross_entropy", "binary_cross_entropy_with_logits", "multi_margin_loss"),
            *("multilabel_margin_loss", "max_unpool1d", "max_unpool2d", "max_unpool3d", "grid_sample"),
        )
    ),
}
EVERY_OP = [op for op in catalog.OPS if op != "schedule"]
# The remedies are Python on either path, so the native path does not repeat them.
REMEDIES = {} if os.environ.get("SAFEOPS_NATIVE") == "on" else {"rewrite": {}, "fallback": {"fallback": EVERY_OP}}
counts = Counter()


def copied(sample, device):
    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        result = value.detach().to(device, copy=True) if 0 in value.stride() else result.copy_(value.detach())
        return result.requires_grad_(value.requires_grad)

    return tree_map(copy, (sample.input, sample.args, sample.kwargs))


def outcome(function, sample, device, in_place):
    """The results, the gradients, the inputs afterwards and the random state; or the error's type."""
    first, args, kwargs = inputs = copied(sample, device)
    tensors = [value for value in tree_leaves(inputs) if isinstance(value, torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    # `torch.manual_seed` formats a stack trace for each kind of device that is absent, which outweighs most calls.
    torch.default_generator.manual_seed(0)
    if device != "cpu":
        torch.get_device_module(device).manual_seed(0)
    try:
        result = function(first.clone() if in_place else first, *args, **kwargs)
        results = tree_leaves(result)
        if leaves and results[0].requires_grad:
            weights = (torch.arange(results[0].numel()) % 3 + 1).reshape(results[0].shape).to(results[0])
            results += [g for g in torch.autograd.grad(results[0], leaves, weights, allow_unused=True) if g is not None]
        return [t.detach().cpu().to_dense() for t in (*results, *tensors)] + [torch.get_rng_state()]
    except Exception as error:
        return type(error)


def differs(result, expected, exact):
    if isinstance(expected, type) or isinstance(result, type):
        same = isinstance(expected, type) and isinstance(result, type) and issubclass(result, expected)
        return None if same else f"{result if isinstance(result, type) else 'a result'} for {expected!r:.80}"
    if len(result) == len(expected) and all(a.dtype == b.dtype and a.equal(b) for a, b in zip(result, expected)):
        return None
    try:
        torch.testing.assert_close(result, expected, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))
    except AssertionError as error:
        return str(error)[:200]
    return None


def compare(op, function, sample, device, in_place):
    """Yields (setting, difference or None) for each way of guarding one call."""
    for place in dict.fromkeys(["cpu", device]):
        with safeops.guard(mode="off"):
            stock = outcome(function, sample, place, in_place)
        if place == "cpu":
            on_cpu = stock
        counts["calls"] += 1
        counts["calls that torch refuses"] += isinstance(stock, type)
        settings = {mode: {"mode": mode, "disable": "ascend-index-put"} for mode in ("raise", "defer")}
        # The host draws from its own random stream, and the simulated device has no sparse tensors.
        if place != "cpu" and catalog.description(op.name).is_repeatable and not sample.kwargs.get("sparse"):
            settings.update(REMEDIES)
        elif place != "cpu" and sample.kwargs.get("sparse"):
            continue
        for name, options in settings.items():
            safeops.enable(**options)
            result = outcome(function, sample, place, in_place)
            safeops.check()
            safeops.disable()
            exact = name in ("raise", "defer")
            yield f"{name} on {place}", differs(result, stock if exact else on_cpu, exact)


def main(device, *dtype_names):
    warnings.simplefilter("ignore")
    if device == "simulated":
        device = safeops.testing.simulate() and "npu"
    failures = []
    for op in (op for op in op_db if op.name in NAMES):
        counts["ops"] += 1
        supported = op.supported_dtypes("cpu")
        for dtype in [t for t in supported if not dtype_names or str(t).removeprefix("torch.") in dtype_names]:
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(0)
            differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            # `op.sample_inputs` calls this, after a slow search of the stack for torch's own test.
            for sample in op.sample_inputs_func(op, "cpu", dtype, differentiable):
                counts["samples"] += 1
                for function, in_place in ((op.op, False), (op.inplace_variant, True)):
                    for setting, problem in compare(op, function, sample, device, in_place) if function else ():
                        counts["comparisons"] += 1
                        if problem:
                            failures.append(f"{op.name} {dtype} {setting} {sample.summary()}: {problem}")
        for bad in op.error_inputs_func(op, "cpu") if op.error_inputs_func else ():
            counts["error inputs"] += 1
            sample = bad.sample_input
            for mode in ("raise", "defer"):
                try:
                    with safeops.guard(mode=mode):
                        op(sample.input, *sample.args, **sample.kwargs)
                    failures.append(f"{op.name} in {mode} did not raise {bad.error_regex}")
                except bad.error_type:
                    pass
                safeops.disable()
    print(json.dumps({**counts, "failures": failures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
