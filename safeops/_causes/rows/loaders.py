"""What a framework tells the core about its data loaders."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from safeops._core.backend import Backend


class Source(NamedTuple):
    """All that is needed to load a batch as its loader did."""

    dataset: Any
    collate: Any
    batched: bool  # `collate` gets a list of samples, and not the answer to one lookup
    workers: int = 0
    start_worker: Any = None  # the loader's `worker_init_fn`
    start_method: str | None = None  # multiprocessing's, for the workers


class Loaders(abc.ABC):
    """Each framework has one."""

    backend: Backend
    tensor: type
    subset: type
    stacker: Any
    """The framework's own collate function, which puts the samples along the first dimension, in order."""

    @abc.abstractmethod
    def source(self, iterator: Any) -> Source: ...

    @abc.abstractmethod
    def copy(self, tensor: Any, most_bytes: int) -> Any:
        """A private copy, as a tensor or an array. None unless the tensor is dense, on the host, and no larger."""

    # The rest is called only after a fault.

    @abc.abstractmethod
    def fetch(self, source: Source, drawn: Any) -> Any:
        """The batch for one draw of the sampler."""

    @abc.abstractmethod
    def to_tensor(self, array: Any) -> Any: ...

    @abc.abstractmethod
    def prepare_worker(self, source: Source, number: int) -> None:
        """Set up what the framework does in each worker."""

    def become_worker(self, source: Source, number: int) -> None:
        """Make this process look like one of the loader's workers."""
        self.prepare_worker(source, number)
        if source.start_worker is not None:
            source.start_worker(number)

    @abc.abstractmethod
    def random_state(self) -> Any:
        """That of the framework's own generators. Equal states pickle alike."""

    @abc.abstractmethod
    def set_random_state(self, saved: Any) -> None: ...
