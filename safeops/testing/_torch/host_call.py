"""Calling a host kernel with a device call's arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch

from safeops.testing._torch import bad_input, defects, memory, placement
from safeops.testing._torch.bad_input import Arguments


class Overload:
    """What is worth working out once for each overload."""

    def __init__(self, name: str) -> None:
        self.overload = defects.find(name)
        self.kernel = name.partition(".")[0]
        schema = self.overload._schema.arguments
        self.parameters = [parameter.name for parameter in schema]
        self.written = [p.name for p in schema if p.alias_info and p.alias_info.is_write]
        self.is_random = torch.Tag.nondeterministic_seeded in self.overload.tags
        self.trap = bad_input.TRAPS.get(self.kernel)
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.kernel.partition("::")[2])
        self._tensors = [] if takes_numbers else [p.name for p in schema if str(p.type) == "Tensor"]

    def adapt(self, arguments: Arguments) -> None:
        """Put the arguments in the form that the host's kernel needs."""
        if self.kernel == "aten::gather" and arguments["index"].dtype == torch.int32:
            arguments["index"] = arguments["index"].long()  # torch 2.14 misreads an expanded int32 index
        # torch hands a Python kernel the 2 in `x % 2` as a number, where the op wants a tensor.
        for name in self._tensors:
            number = arguments[name]
            if isinstance(number, (int, float, complex)):
                other = next(t for value in arguments.values() for t in placement.tensors(value))
                arguments[name] = torch.tensor(number, dtype=torch.result_type(other, number))

    def call(self, arguments: Arguments) -> Any:
        return self.overload._op(**arguments)


describe = functools.cache(Overload)


class Moved:
    """Carries one call's arguments to the host and its results back."""

    def __init__(self) -> None:
        self.has_host_tensor = False
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def down(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            host = value if value.is_cpu else memory.on_host(value)
            self.has_host_tensor |= host is value
            self._originals[id(host)] = (value, host)
            return host
        if isinstance(value, (list, tuple)):
            return [self.down(item) for item in value]
        if isinstance(value, torch.device):
            if value.index:
                raise RuntimeError(f"invalid device ordinal: there is one simulated device, not {value}")
            return memory.CPU
        return value

    def up(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(self.up(item) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._originals:
            return memory.on_device(value)
        original = self._originals[id(value)][0]
        if original.shape != value.shape or original.stride() != value.stride():  # resized, as `out=` may be
            memory.on_device(value, into=original)
        return original
