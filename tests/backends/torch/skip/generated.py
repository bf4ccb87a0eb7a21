"""Training loops drawn at random, with faults drawn at random, and what each must end in.

The model of the right outcome is stock torch running the same loop without the bad steps.
"""

import copy
import math
import random
from typing import NamedTuple

import torch

import safeops
from tests.backends.torch.skip.training import Net, adam, assert_same, batch, loss_of, state_of

# The op and value that each kind of fault must be named by.
NAMED = {
    "id": ("embedding", 10),
    "label": ("cross_entropy", 3),
    "nan": ("safe_loss", math.nan),
    "gradient": ("step", math.nan),
    "remap": ("index", 7),
    "evaluation": ("embedding", 11),
}
IN_A_STEP = ("id", "label", "nan", "gradient")


class Loop(NamedTuple):
    seed: int
    device: str
    steps: int
    accumulation: int
    ahead: int  # batches that are prepared before their turn
    amp: bool
    ema: bool
    saves: frozenset  # after these batches
    evaluations: frozenset  # after these steps
    faults: dict  # by batch

    def is_bad(self, step):
        return any(number // self.accumulation == step for number, kind in self.faults.items() if kind in IN_A_STEP)


def draw(seed, mode, devices, kinds=tuple(NAMED)):
    pick = random.Random(seed)
    steps, accumulation, amp = pick.randint(2, 5), pick.randint(1, 3), pick.random() < 0.3
    batches = range(steps * accumulation)
    # Only `skip` judges gradients, and it leaves a scaler's to the scaler.
    kinds = [kind for kind in kinds if kind != "gradient" or (mode == "skip" and not amp)]
    faults = {number: pick.choice(kinds) for number in pick.sample(batches, pick.randint(0, 2))}
    evaluations = {step for step in range(steps) if pick.random() < 0.3}
    evaluations |= {number // accumulation for number, kind in faults.items() if kind == "evaluation"}
    saves = frozenset(number for number in batches if pick.random() < 0.3)
    device, ahead, ema = pick.choice(devices), pick.randint(0, 2), pick.random() < 0.5
    return Loop(seed, device, steps, accumulation, ahead, amp, ema, saves, frozenset(evaluations), faults)


class Run:
    """With `is_model`, it has no faults, and leaves out the steps that would have had one."""

    def __init__(self, loop, is_model=False, wrap=lambda model: model, rank=0, faulty_rank=0):
        self.loop, self.is_model, self.rank = loop, is_model, rank
        self.faults = {} if is_model or rank != faulty_rank else loop.faults
        self.model = Net().to(loop.device)
        self.average, self.wrapped = copy.deepcopy(self.model), wrap(self.model)
        self.optimizer = adam(self.model)
        self.scaler = torch.amp.GradScaler(loop.device, init_scale=4, enabled=loop.amp)
        self.done, self.error = 0, None
        self.weights, self.seen = [self._weights()], {}  # after each step; what the loop saved or showed

    def _weights(self):
        return [weight.detach().clone() for weight in self.model.parameters()], *state_of(self.optimizer, self.scaler)

    def _prepare(self, number):
        fault, device = self.faults.get(number), self.loop.device
        ids, noise, labels = batch(100 * self.rank + number, fault if fault in ("id", "label", "nan") else None)
        labels[0] = 7 if fault == "remap" else labels[0]
        return ids.to(device), noise.to(device), torch.arange(4, device=device)[labels.to(device)]

    def _learn(self, number, data):
        with torch.autocast(self.loop.device, torch.bfloat16, enabled=self.loop.amp):
            loss = loss_of(self.wrapped, data)
        if self.faults.get(number) == "gradient":
            loss = loss + (self.model.head.bias * 0).sum().sqrt()
        self.scaler.scale(loss).backward()
        if number in self.loop.saves:
            self.seen["save", number] = state_of(self.model)

    def _evaluate(self, step):
        ids, noise, _ = batch(step)
        numbers = range(step * self.loop.accumulation, (step + 1) * self.loop.accumulation)
        ids[0] = 11 if any(self.faults.get(number) == "evaluation" for number in numbers) else ids[0]
        with torch.no_grad():
            self.seen["scores", step] = self.model.eval()(ids.to(self.loop.device), noise.to(self.loop.device)).cpu()
        self.model.train()

    def _train(self):
        loop, ready = self.loop, {}
        for step in range(loop.steps):
            self.optimizer.zero_grad()
            left_out = self.is_model and loop.is_bad(step)
            for number in () if left_out else range(step * loop.accumulation, (step + 1) * loop.accumulation):
                for coming in range(number, number + loop.ahead + 1):
                    ready[coming] = ready.get(coming) or self._prepare(coming)
                self._learn(number, ready.pop(number))
            if not left_out:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            self.done += 1
            self.weights.append(self._weights())
            for kept, new in zip(*(each.state_dict().values() for each in (self.average, self.model) if loop.ema)):
                kept.copy_((kept + new) / 2)
            if step in loop.evaluations:
                self._evaluate(step)
        safeops.check()

    def __call__(self):
        try:
            self._train()
        except safeops.BadInputError as error:
            self.error = error
        return self

    def assert_right(self, model, mode):
        loop = self.loop
        fatal = [kind for kind in loop.faults.values() if mode != "skip" or kind not in IN_A_STEP]
        assert (self.error is not None) == bool(fatal), (loop, self.error)
        assert mode == "skip" or not any(map(loop.is_bad, range(self.done))), loop
        assert_same([*self.weights, self._weights()], [*model.weights[: self.done + 1], model.weights[self.done]])
        if fatal:
            assert str((self.error.op, self.error.value)) in [str(NAMED[kind]) for kind in fatal], (loop, self.error)
        else:
            assert_same(state_of(self.model, self.average), state_of(model.model, model.average))
        for (what, number), seen in self.seen.items() if mode == "skip" or not fatal else ():
            if what == "save" and loop.is_bad(number // loop.accumulation):
                assert all(values.isfinite().all() for values in seen[0].values()), loop
            else:
                assert_same(seen, model.seen[what, number])
