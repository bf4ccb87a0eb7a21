"""Whatever the loop and wherever the fault, a run raises with its state clean, or ends as if without the bad steps."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops
from tests.backends.torch.skip.generated import Run, draw

MODES = ("skip", "async", "skip", "defer", "skip", "raise")


def as_a_trainer(everyone, run):
    """A thread answers for its own faults once it has taken a step, and until the others have ended."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    optimizer.step()
    everyone.wait()
    run()
    everyone.wait()


def check(seed, device):
    mode = MODES[seed % len(MODES)]
    alone = seed % 5 > 0  # a worker's fault stops every trainer, so loops that run side by side have no workers
    loops = [draw(2 * seed + thread, mode, ("cpu", device.type), threads=alone) for thread in range(2 - alone)]
    models = [Run(loop, is_model=True)() for loop in loops]
    safeops.enable(mode=mode)
    runs = [Run(loop) for loop in loops]
    if len(runs) == 1:
        runs[0]()
    else:
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(functools.partial(as_a_trainer, threading.Barrier(len(runs), timeout=60)), runs))
    safeops.disable()
    for run, model in zip(runs, models):
        run.assert_right(model, mode)


@pytest.mark.parametrize("seed", [*range(30), 127])  # the last has a scaler on a pool
def test_a_generated_loop(device, seed):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 1000))
def test_many_more(device, seed):
    check(seed, device)
