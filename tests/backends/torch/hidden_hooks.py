"""A script: use safeops in a torch that has lost one private hook, for each hook named, and print what happened."""

import contextlib
import json
import multiprocessing
import operator
import sys
import warnings

import torch

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.calls import CALLS, with_gradients


def hide(path):
    owner, _, name = path.rpartition(".")
    with contextlib.suppress(AttributeError):  # an older torch never had it
        delattr(operator.attrgetter(owner)(torch) if owner else torch, name)


def mechanism():
    from safeops._backends.torch.intercept.mechanism import chosen  # this looks for the hooks, so it comes late

    return type(chosen()).__name__


def is_refused(form, device):
    try:
        CALLS[form].run(device, 3)
    except (IndexError, RuntimeError) as error:
        return isinstance(error, safeops.BadInputError)
    return False


def on_the_host(path):
    forms = ["t[i, j] = v", "t[:, i]", "gather", "one_hot", "cross_entropy", "embedding_bag"]
    expected = [with_gradients(CALLS[form].run("cpu", 1)) for form in forms]
    hide(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", safeops.SafeOpsWarning)
        safeops.enable(fallback="aten::mul,aten::cumsum")
    torch.testing.assert_close([with_gradients(CALLS[form].run("cpu", 1)) for form in forms], expected)
    assert (torch.ones(2) * 2).cumsum(0).tolist() == [2, 4]
    return {
        "mechanism": mechanism(),
        "unguarded": [CALLS[form].op for form in forms if not is_refused(form, "cpu")],
        "skipped": [op for (_, op), reason in state.status.items() if reason],
        "warned": any(warning.category is safeops.SafeOpsWarning for warning in caught),
    }


def on_the_simulated_device(path):
    """The older mechanisms get no second device in the releases that need them, so they meet one here."""
    simulator = safeops.testing.simulate()
    expected = {form: with_gradients(call.run("cpu", 1)) for form, call in CALLS.items()}
    hide(path)
    safeops.enable(devices="npu")
    reached = [form for form, call in CALLS.items() if state.status["torch", call.op] is None]
    for form in reached:
        simulator.reset()
        safeops.enable(devices="npu")
        assert is_refused(form, "npu"), form
        safeops.testing.simulate(faulting=[CALLS[form].op])
        safeops.enable(devices="npu", fallback=CALLS[form].op)
        torch.testing.assert_close(with_gradients(CALLS[form].run("npu", 1)), expected[form], msg=form)

    safeops.testing.simulate(faulting=["index_put", "aten::sort"])
    safeops.enable(devices="npu", fallback="aten::sort")
    torch.testing.assert_close(with_gradients(CALLS["t[i, j] = v"].run("npu", 1)), expected["t[i, j] = v"])
    assert torch.tensor([2, 1]).to("npu").sort().values.tolist() == [1, 2]
    safeops.testing.simulate(missing=["gather"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", safeops.SafeOpsWarning)
        torch.testing.assert_close(with_gradients(CALLS["gather"].run("npu", 1)), expected["gather"])

    return {
        "mechanism": mechanism(),
        "unguarded": sorted({CALLS[form].op for form in CALLS if form not in reached}),
        "at once": [mode for mode in ("defer", "skip") if raises_at_once(simulator, mode)],
    }


def raises_at_once(simulator, mode):
    """A loss whose labels cannot be replaced goes on to index with them. The device must survive either way."""

    @safeops.safe_loss(labels=lambda scores, targets: targets[:, 0], num_classes=3)
    def loss(scores, targets):
        return scores[targets[:, 0]].sum()

    simulator.reset()
    safeops.enable(devices="npu", mode=mode)
    scores = torch.nn.Parameter(torch.ones(3, device="npu"))
    optimizer, at_once = torch.optim.SGD([scores], lr=1), True
    with warnings.catch_warnings(), contextlib.suppress(safeops.BadIndexError):
        warnings.simplefilter("ignore", safeops.SafeOpsWarning)
        loss(scores, torch.tensor([[0], [3]]).to("npu")).backward()
        at_once = False
        optimizer.step()
    assert scores.tolist() == [1, 1, 1]
    return at_once


if __name__ == "__main__":
    trial, paths = globals()[sys.argv[1]], sys.argv[2:]
    # Each trial needs a process of its own, and forking saves importing torch for each.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with context.Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(paths, pool.map(trial, paths, chunksize=1)))))
