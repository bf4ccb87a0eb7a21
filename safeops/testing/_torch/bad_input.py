"""Tell bad values, which fault a device late, from bad shapes and dtypes, which are refused at once.

A call that fails on the host is repeated with harmless values. If it then passes, the values were at fault,
and its result stands for the garbage that a device would return. Host kernels that would crash or pass on
bad values are checked first. These rules share no code with the guards, so that each tests the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from safeops.testing._torch.defects import KERNELS

Arguments = dict[str, Any]


class Trap(NamedTuple):
    harmless: Callable[[Arguments], Arguments]
    """Replacements for the arguments whose values can be bad."""
    is_bad: Callable[[Arguments], bool] = lambda arguments: False
    """Whether the values are bad in a way that the host kernel does not report."""


def _filled(value: int, *names: str) -> Callable[[Arguments], Arguments]:
    return lambda arguments: {name: torch.full_like(arguments[name], value) for name in names}


def _outside(values: torch.Tensor, size: int) -> bool:
    return not ((values >= 0) & (values < size)).all()


def _harmless_indices(arguments: Arguments) -> Arguments:
    indices = arguments["indices"]
    return {"indices": [i if i is None or is_mask(i) else torch.zeros_like(i) for i in indices]}


def is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _bad_ids(arguments: Arguments) -> bool:
    if "num_weights" in arguments:
        return _outside(arguments["indices"], arguments["num_weights"])
    weight = arguments["weight"]
    return weight.dim() > 0 and _outside(arguments["indices"], len(weight))


def _bad_bags(arguments: Arguments) -> bool:
    if _bad_ids(arguments):
        return True
    offsets = arguments.get("offsets")
    if offsets is None or offsets.dim() != 1 or not len(offsets):
        return False
    return bool(offsets[0] != 0 or offsets[-1] > arguments["indices"].numel() or (offsets.diff() < 0).any())


def _harmless_bags(arguments: Arguments) -> Arguments:
    harmless = _filled(0, *{"indices", "offsets"} & set(arguments))(arguments)
    if arguments.get("include_last_offset"):
        harmless["offsets"][1:] = arguments["indices"].numel()
    return harmless


def _bad_rois(arguments: Arguments) -> bool:
    rois = arguments["rois"]
    if rois.dim() != 2 or rois.shape[1] != 5:
        return False
    images = arguments["batch_size"] if "batch_size" in arguments else len(arguments["input"])
    return _outside(rois[:, 0].trunc(), images) or not rois.isfinite().all()


def _bad_ctc_targets(arguments: Arguments) -> bool:
    targets, lengths = arguments["targets"], torch.as_tensor(arguments["target_lengths"], device="cpu")
    if targets.dim() == 2 and lengths.shape == targets.shape[:1]:  # padding is never read
        targets = targets[torch.arange(targets.shape[1], device="cpu") < lengths[:, None]]
    elif targets.dim() == 1:
        targets = targets[: int(lengths.sum())]
    return _outside(targets, arguments["log_probs"].shape[-1])


def _bad_probabilities(arguments: Arguments) -> bool:
    return not all(((arguments[name] >= 0) & (arguments[name] <= 1)).all() for name in ("self", "target"))


def _harmless_chances(arguments: Arguments) -> Arguments:
    if "p" not in arguments:
        return _filled(0, "self")(arguments)
    return _filled(0, "p")(arguments) if isinstance(arguments["p"], torch.Tensor) else {}


def _bad_repeats(arguments: Arguments) -> bool:
    """With no `output_size`, the host reads the repeats and refuses them itself."""
    return arguments.get("output_size") is not None and bool((arguments["repeats"] < 0).any())


def _harmless_repeats(arguments: Arguments) -> Arguments:
    size = arguments.get("output_size")
    return {} if size is None else {"repeats": arguments["repeats"].new_full((1,), size)}


def _bad_offsets(offsets: torch.Tensor | None, size: int) -> bool:
    return offsets is not None and (_outside(offsets, size + 1) or bool((offsets.diff() < 0).any()))


def _bad_segments(arguments: Arguments) -> bool:
    """Unless the call is `unsafe`, the host checks the lengths."""
    lengths, size = arguments.get("lengths"), arguments["data"].shape[arguments.get("axis", 0)]
    if lengths is not None and (arguments.get("unsafe") or "grad" in arguments):
        return _bad_offsets(lengths.cumsum(-1), size)
    return _bad_offsets(arguments.get("offsets"), size)


def _harmless_segments(arguments: Arguments) -> Arguments:
    given = [name for name in ("lengths", "offsets") if arguments.get(name) is not None]
    return _filled(0, *given)(arguments) if _bad_segments(arguments) else {}


def _bad_groups(arguments: Arguments) -> bool:
    left, right = arguments["self"], arguments["mat2"]
    return _bad_offsets(arguments.get("offs"), left.shape[0] if right.dim() == 3 else right.shape[left.dim() - 2])


def _bad_grid(arguments: Arguments) -> bool:
    grid, padding = arguments["grid"], arguments["padding_mode"]
    lost = ~grid.isfinite() if padding == 2 else grid.isnan()
    return arguments["interpolation_mode"] == 0 and padding != 0 and bool(lost.any())


def _no_entries(arguments: Arguments) -> Arguments:
    return {**_filled(0, "compressed_idx")(arguments), "plain_idx": arguments["plain_idx"][..., :0], "nnz": 0}


_BY_OP = {
    "index index_put": Trap(_harmless_indices),
    "gather scatter scatter_add scatter_reduce take put": Trap(_filled(0, "index")),
    "index_select index_add index_copy index_fill aten::index_reduce aten::index_reduce_": Trap(_filled(0, "index")),
    "masked_scatter": Trap(_filled(0, "mask")),
    "embedding": Trap(_filled(0, "indices"), _bad_ids),
    "aten::embedding_renorm_": Trap(_filled(0, "indices")),
    "embedding_bag": Trap(_harmless_bags, _bad_bags),
    "nll_loss multi_margin_loss multilabel_margin_loss": Trap(_filled(0, "target")),
    "binary_cross_entropy": Trap(_filled(0, "self", "target"), _bad_probabilities),
    "multinomial poisson _assert_async": Trap(_filled(1, "self")),
    "roi_align roi_pool ps_roi_align ps_roi_pool": Trap(_filled(0, "rois"), _bad_rois),
    "ctc_loss": Trap(_filled(0, "targets"), _bad_ctc_targets),
    "bernoulli": Trap(_harmless_chances),
    "repeat_interleave": Trap(_harmless_repeats, _bad_repeats),
    "max_unpool": Trap(_filled(0, "indices")),
    "segment_reduce": Trap(_harmless_segments, _bad_segments),
    "_grouped_mm": Trap(lambda arguments: _filled(0, *{"offs"} & set(arguments))(arguments), _bad_groups),
    "aten::grid_sampler_2d_backward": Trap(_filled(0, "grid"), _bad_grid),
    "sparse_compressed_tensor": Trap(_no_entries),
}
TRAPS = {kernel: trap for ops, trap in _BY_OP.items() for op in ops.split() for kernel in KERNELS.get(op, [op])}


def run(trap: Trap, call: Callable[[Arguments], Any], arguments: Arguments) -> tuple[Any, bool]:
    """The result of a host kernel, and whether its input was bad."""
    if not trap.is_bad(arguments):
        try:
            return call(arguments), False
        except (IndexError, RuntimeError, ValueError):
            pass
    return call({**arguments, **trap.harmless(arguments)}), True
