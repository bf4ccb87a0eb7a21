"""The call behind each H200 log, on the simulated device. Prints how each one that is named ended, as JSON."""

import json
import sys
import traceback

import torch
import torch.nn.functional as F

import safeops.testing


def on(values):
    return torch.tensor(values, device="npu")


def ones(*shape):
    return torch.ones(shape, device="npu")


CALLS = {
    "assert_async": lambda: torch._assert_async(on(False)),
    "bce": lambda: F.binary_cross_entropy(on([0.5, 1.5]), on([0.0, 1.0])),
    "bernoulli": lambda: torch.bernoulli(on([0.5, 1.5])),
    "compiled_embedding": lambda: torch.compile(lambda w, i: F.embedding(i, w) * 2)(ones(50, 2), on([1, 50])),
    "compiled_index_put": lambda: torch.compile(lambda x, i: x.index_put((i,), x[0]) * 2)(ones(5), on([1, 7])),
    "cross_entropy": lambda: F.cross_entropy(ones(2, 3), on([0, 3])),
    "embedding": lambda: F.embedding(on([1, 9]), ones(5, 2)),
    "generate_after_overflow": lambda: torch.multinomial(on([[1.0, float("inf")]]).softmax(-1), 1),
    "index": lambda: ones(5, 3)[on([1, 7])],
    "index_add": lambda: ones(5).index_add(0, on([7]), ones(1)),
    "index_copy": lambda: ones(5).index_copy(0, on([7]), ones(1)),
    "index_put_accumulate": lambda: ones(5).index_put_((on([1, 7]),), on(1.0), accumulate=True),
    "masked_scatter": lambda: ones(3).masked_scatter(on([True, True, True]), ones(2)),
    "multi_margin": lambda: F.multi_margin_loss(ones(2, 3), on([0, 3])),
    "multinomial": lambda: torch.multinomial(on([0.5, float("nan")]), 1),
    "one_hot": lambda: F.one_hot(on([0, 3]), 3),
    "poisson": lambda: torch.poisson(on([1.0, -1.0])),
    "repeat_negative": lambda: ones(3).repeat_interleave(on([2, -1, 2]), output_size=3),
    "scatter_add": lambda: ones(5).scatter_add(0, on([1, 7]), ones(2)),
    # The simulated device has no sparse tensors, so this is the check that their constructor makes.
    "sparse_checked": lambda: torch._validate_compressed_sparse_indices(True, on([0, 1, 2]), on([0, 5]), 2, 3, 2),
    "static_cache_overflow": lambda: ones(1, 2, 4, 8).index_copy_(2, on([0, 1, 2, 3, 4]), ones(1, 2, 5, 8)),
}


def ending(name):
    safeops.testing.simulate()
    if name.startswith("compiled"):
        from tests.backends.torch.inductor import allow_simulated_device

        allow_simulated_device()
    message, lines = "", []
    try:
        CALLS[name]()
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == __file__]
    try:
        alive = ones(1).item() == 1
    except RuntimeError:
        alive = False
    return {"message": message, "at_its_line": lines[-1:] == [CALLS[name].__code__.co_firstlineno], "alive": alive}


if __name__ == "__main__":
    print(json.dumps({name: ending(name) for name in sys.argv[1:]}))
