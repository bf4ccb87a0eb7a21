"""Training loops drawn at random, with faults drawn at random, and what each must end in.

The model of the right outcome is stock torch running the same loop without the bad steps.
"""

import contextlib
import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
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
    threaded: bool  # another thread makes the forward passes
    pooled: bool  # a pool takes the steps
    probed: bool  # a second optimizer trains on detached scores
    cached: bool  # the model is entered through `training_step`, and writes to a cache
    retried: bool  # a dropped step is tried twice more, through the forward passes that it has kept

    def is_bad(self, step):
        return any(number // self.accumulation == step for number, kind in self.faults.items() if kind in IN_A_STEP)


def draw(seed, mode, devices, kinds=tuple(NAMED), threads=True):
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
    extras = [pick.random() < share for share in (0.3 * threads, 0.3 * threads, 0.4, 0.4, 0.4)]
    return Loop(seed, device, steps, accumulation, ahead, amp, ema, saves, frozenset(evaluations), faults, *extras)


class Caching(torch.nn.Module):
    """Only the even rows of its cache are aimed at. The row that is nearest to a bad id's is odd."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(20))

    def training_step(self, model, ids, noise):
        return model(ids, noise)

    def note(self, table, inputs, rows):
        if table.training:
            self.cache.index_put_((2 * inputs[0],), rows.detach().float().sum(1), accumulate=True)


class Run:
    """With `is_model`, it has no faults, and leaves out the steps that would have had one."""

    def __init__(self, loop, is_model=False, wrap=lambda model: model, rank=0, faulty_rank=0):
        self.loop, self.is_model, self.rank = loop, is_model, rank
        self.faults = {} if is_model or rank != faulty_rank else loop.faults
        self.model = Net().to(loop.device)
        self.average, self.wrapped = copy.deepcopy(self.model), wrap(self.model)
        self.optimizer = adam(self.model)
        self.probe, self.outer = torch.nn.Linear(3, 1).to(loop.device), Caching().to(loop.device)
        self.probe_optimizer = adam(self.probe)
        if loop.cached:
            self.model.table.register_forward_hook(self.outer.note)
        self.scaler = torch.amp.GradScaler(loop.device, init_scale=4, enabled=loop.amp)
        self.done, self.error = 0, None
        self.weights, self.seen = [self._weights()], {}  # after each step; what the loop saved or showed

    def _weights(self):
        weights = [weight.detach().clone() for weight in self.model.parameters()]
        return weights, *state_of(self.optimizer, self.scaler, self.probe)

    def _prepare(self, number):
        fault, device = self.faults.get(number), self.loop.device
        ids, noise, labels = batch(100 * self.rank + number, fault if fault in ("id", "label", "nan") else None)
        labels[0] = 7 if fault == "remap" else labels[0]
        return ids.to(device), noise.to(device), torch.arange(4, device=device)[labels.to(device)]

    def _scores(self, ids, noise):
        scores = self.outer.training_step(self.wrapped, ids, noise) if self.loop.cached else self.wrapped(ids, noise)
        self.features = scores.detach().float()
        return scores

    def _loss(self, data):
        with torch.autocast(self.loop.device, torch.bfloat16, enabled=self.loop.amp):
            return loss_of(self._scores, data)

    def _step(self):
        if self.loop.pooled:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.scaler.step, self.optimizer).result()
        else:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.loop.probed:
            self.probe_optimizer.zero_grad()
            self.probe(self.features).square().sum().backward()
            self.probe_optimizer.step()

    def _learn(self, number, data):
        loss = self.worker.apply(self._loss, (data,)) if self.loop.threaded else self._loss(data)
        if self.faults.get(number) == "gradient":
            loss = loss + (self.model.head.bias * 0).sum().sqrt()
        self.losses.append(loss)
        self.scaler.scale(loss).backward(retain_graph=self.loop.retried)
        if number in self.loop.saves:
            self.seen["save", number] = state_of(self.model)

    def _retry(self):
        self.optimizer.zero_grad()
        for loss in self.losses:
            self.scaler.scale(loss).backward(retain_graph=True)
        self._step()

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
            left_out, self.losses = self.is_model and loop.is_bad(step), []
            for number in () if left_out else range(step * loop.accumulation, (step + 1) * loop.accumulation):
                for coming in range(number, number + loop.ahead + 1):
                    ready[coming] = ready.get(coming) or self._prepare(coming)
                self._learn(number, ready.pop(number))
            if not left_out:
                self._step()
            for _ in range(2) if loop.retried and not self.is_model and safeops.step_was_dropped() else ():
                self._retry()
            self.done += 1
            self.weights.append(self._weights())
            for kept, new in zip(*(each.state_dict().values() for each in (self.average, self.model) if loop.ema)):
                kept.copy_((kept + new) / 2)
            if step in loop.evaluations:
                self._evaluate(step)
        safeops.check()

    def __call__(self):
        try:
            with ThreadPool(1) if self.loop.threaded else contextlib.nullcontext() as self.worker:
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
        assert not self.outer.cache[1::2].any(), loop
        if fatal:
            assert str((self.error.op, self.error.value)) in [str(NAMED[kind]) for kind in fatal], (loop, self.error)
        else:
            assert_same(
                state_of(self.model, self.average, self.outer), state_of(model.model, model.average, model.outer)
            )
        for (what, number), seen in self.seen.items() if mode == "skip" or not fatal else ():
            if what == "save" and loop.is_bad(number // loop.accumulation):
                assert all(values.isfinite().all() for values in seen[0].values()), loop
            else:
                assert_same(seen, model.seen[what, number])
