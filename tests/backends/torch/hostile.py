"""Seeded programs that are valid but hostile to a hook. `python hostile.py FIRST END` prints what each one observes.

It never imports safeops, so it can be run with and without.
"""

import collections.abc
import dataclasses
import gc
import json
import mmap
import random
import sys
import warnings

import numpy as np
import torch
from torch.utils import data

ROWS = 12
calls = []


def counting(kind):
    """Have a class note each use of its instances, and their end."""

    def noted(name, method):
        def call(self, *args):
            calls.append(f"{kind.__name__}.{name}{args[:1] if name == '__getattribute__' else ''}")
            return method(self, *args)

        return call

    special = "getattribute setattr hash eq len iter bool getitem getitems index repr call"
    for name in (f"__{word}__" for word in special.split()):
        inherited = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        if inherited is not None:
            setattr(kind, name, noted(name, inherited))
    kind.__del__ = lambda self, note=calls.append: note(f"{kind.__name__} is freed")
    return kind


# Datasets


class Table:
    __slots__ = ("features",)

    def __init__(self, buffer):
        self.features = np.frombuffer(buffer, np.float32).reshape(ROWS, -1)[:, :4]

    def __len__(self):
        return ROWS

    def __getitem__(self, key):
        index = np.asarray(key.index if isinstance(key, Key) else key)
        return torch.from_numpy(self.features[int(index)] if not index.ndim else self.features[index]), index % 3


@counting
class Slotted(Table):
    __slots__ = ()


@counting
class Unhashable(Table):
    def __eq__(self, other):
        raise TypeError("these cannot be compared")


@counting
class Noisy(Table):
    def __getitem__(self, key):
        features, label = Table.__getitem__(self, key)
        return features + torch.rand(()) + random.random() + np.random.rand(), label


@counting
class Stream(data.IterableDataset):
    def __init__(self, buffer):
        self.rows = (Table(buffer)[index] for index in range(ROWS))  # it can be read only once

    def __iter__(self):
        return self.rows


DATASETS = [Slotted, Unhashable, Noisy, Stream, lambda buffer: [Table(buffer)[index] for index in range(ROWS)]]


# Samplers


@counting
class Key:
    def __init__(self, index):
        self.index = index

    def __index__(self):
        return self.index


@counting
class Keys(list):
    pass


def reused(order):
    """One list, filled again for each batch."""
    keys = []
    for start in range(0, ROWS, 4):
        keys[:] = order[start : start + 4]
        yield keys


def in_fours(form):
    return lambda order: [form(order[start : start + 4]) for start in range(0, ROWS, 4)]


BATCH_SAMPLERS = [
    reused,
    *map(in_fours, (list, tuple, Keys, torch.tensor, np.array)),
    in_fours(lambda keys: list(map(Key, keys))),
    in_fours(lambda keys: [keys[0], *map(Key, keys[1:])]),
    in_fours(lambda keys: list(map(np.int64, keys))),
]


# Batches


@counting
class Lazy(collections.abc.Mapping):
    def __init__(self, rows):
        self.parts = data.default_collate(rows)

    def __len__(self):
        return 2

    def __iter__(self):
        return iter((0, 1))

    def __getitem__(self, key):
        return self.parts[key] + torch.randint(1, ()) if key else self.parts[0] + torch.rand(())


@counting
class LazyDict(dict):
    def __init__(self, rows):
        super().__init__(enumerate(data.default_collate(rows)))

    def items(self):
        raise TypeError("look its parts up by key")


@counting
class Encoding(collections.UserDict):
    def __init__(self, rows):
        super().__init__(enumerate(data.default_collate(rows)))


@counting
@dataclasses.dataclass(init=False, eq=False, repr=False)
class Record:
    __slots__ = ("parts",)
    parts: list

    def __init__(self, rows):
        self.parts = data.default_collate(rows)

    def __getitem__(self, key):
        return self.parts[key]


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(f"Watched.{function.__name__}")
        with torch._C.DisableTorchFunction():
            return function(*args, **(kwargs or {}))


@counting
class Collator:
    __slots__ = ()
    __hash__ = None

    def __call__(self, rows):
        return [part.as_subclass(Watched) for part in data.default_collate(rows)]


def first_row(rows):
    """A view of the dataset's own memory."""
    return [rows[0][0][None], torch.as_tensor(rows[0][1])[None]]


COLLATORS = [
    lambda: None,
    Collator,
    *(lambda each=each: each for each in (Lazy, LazyDict, Encoding, Record, first_row)),
]


# Optimizers


def optimizers():
    """New classes each time, since torch changes a class when it makes the first instance."""

    class Inherited(torch.optim.Adam):
        pass

    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return True

    class Nested(torch.optim.SGD):
        def step(self, closure=None, *, scale=1):
            return super().step(closure)

    class Own(torch.optim.Optimizer):
        def __init__(self, weights, lr):
            super().__init__(weights, {"lr": lr})

        @torch.no_grad()
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight -= weight.grad * torch.rand(())

    return [Inherited, Comparable, Nested, Own]


def new_loader(choose, buffer, workers):
    dataset, order = choose(DATASETS)(buffer), torch.randperm(ROWS).tolist()
    if workers:  # what passes between processes must pickle
        return data.DataLoader(dataset, 4, num_workers=workers, timeout=120)
    if type(dataset) is Stream:
        return data.DataLoader(dataset, 4, collate_fn=choose(COLLATORS)())
    if type(dataset) is not list and choose([False, False, True]):
        return data.DataLoader(dataset, None, sampler=in_fours(choose([list, torch.tensor]))(order))
    return data.DataLoader(dataset, batch_sampler=choose(BATCH_SAMPLERS)(order), collate_fn=choose(COLLATORS)())


def train(choose, loader, kind):
    model = torch.nn.ModuleList([torch.nn.LazyLinear(3), torch.nn.LazyLinear(3)])  # the first is never used
    optimizer = kind(model.parameters(), lr=0.1)
    optimizer.load_state_dict(optimizer.state_dict())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=False)
    losses, stop = [], choose([1, 3])
    for batch in loader:
        features, labels = batch[0], batch[1]
        loss = torch.nn.functional.cross_entropy(model[1](features), labels)
        loss.backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
        if type(labels) is torch.Tensor and hasattr(torch.utils, "swap_tensors") and labels._base is None:
            del loss
            torch.utils.swap_tensors(labels, torch.ones(1))
        calls.append("a step is done")
        if len(losses) == stop:
            break
    return losses, model[1].weight.tolist(), sorted(vars(optimizer))


def observe(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    buffer, kind = mmap.mmap(-1, ROWS * 2**16), choose(optimizers())
    buffer.write(np.random.rand(ROWS * 2**14).astype(np.float32).tobytes())
    values = train(choose, new_loader(choose, buffer, workers=int(seed % 10 == 9)), counting(kind))
    calls.append("training is done")
    gc.collect()
    buffer.close()  # it fails if anything still points into it
    streams = [torch.rand(()).item(), random.random(), np.random.rand()]
    marks = [sorted(vars(kind)), sorted(vars(kind.step)), type(kind.step).__name__]
    seen, calls[:] = list(calls), []
    return {"values": values, "random streams": streams, "class": marks, "calls": seen}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.optim.SGD([torch.ones(1)], lr=1).step()  # the first step imports much, which slows each later collection
    gc.freeze()
    gc.disable()  # so that what is freed when does not depend on how much else has been allocated
    print(json.dumps({seed: observe(seed) for seed in range(*map(int, sys.argv[1:]))}))
