"""The public surface is promised for every later release, so it changes only on purpose."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import safeops
from safeops import _cli
from safeops._core import catalog, settings
from safeops._core.evidence import events
from tests.process import ROOT

NAMES = {
    "safeops": "BadIndexError BadInputError BadValueError ConfigError DeviceFaultError SafeOpsError SafeOpsWarning "
    "ScheduleError check checked disable enable events guard safe_loss scan step_was_dropped without",
    "safeops.checks": "index offsets within",
    "safeops.ops": "batched_nms nms",
    "safeops.testing": "simulate",
}
PARAMETERS = {
    safeops.enable: "options",
    safeops.disable: "",
    safeops.check: "",
    safeops.events: "",
    safeops.step_was_dropped: "",
    safeops.guard: "target options",
    safeops.safe_loss: "target labels num_classes ignore options",
    safeops.checked: "rules",
    safeops.checks.index: "into dim negative ignore",
    safeops.checks.offsets: "into dim",
    safeops.checks.within: "low high",
    safeops.scan: "loader step report backward",
    safeops.without: "dataset rows",
    safeops.ops.nms: "boxes scores iou_threshold",
    safeops.ops.batched_nms: "boxes scores idxs iou_threshold",
    safeops.testing.simulate: "device missing faulting wrong",
}
FLAGS = {
    "run": "--mode --devices --fallback --disable --schedule --patches --max-skips --max-skipped --report --dump "
    "--native --trace --gradients",
    "list": "--import",
    "build": "",
    "demo": "",
    "doctor": "--json --python",
    "probe": "--device --import --write",
    "explain": "",
    "replay": "",
}


def public(names):
    return " ".join(name for name in names if not name.startswith("_"))


def test_modules():
    assert public(module.name for module in pkgutil.iter_modules(safeops.__path__)) == "auto checks ops testing"
    assert public(module.name for module in pkgutil.iter_modules(safeops.testing.__path__)) == ""


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    assert " ".join(sorted(importlib.import_module(module).__all__)) == NAMES[module]


def test_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", safeops.__version__)


def test_parameters():
    assert {function: public(inspect.signature(function).parameters) for function in PARAMETERS} == PARAMETERS


def test_attributes():
    assert public(vars(safeops.BadInputError)) == "op argument value position count valid device where module samples"
    assert public(vars(safeops.BadValueError)) == "origin"
    assert public(vars(safeops.ScheduleError)) == "step length"
    assert public(field.name for field in dataclasses.fields(events.Event)) == "kind op where count message"


def test_settings_and_their_page():
    names = "mode devices fallback disable schedule patches max_skips max_skipped report dump native trace gradients"
    assert public(settings.Options.__annotations__) == public(settings.TABLE) == names
    assert tuple(settings.MODES) == ("raise", "async", "defer", "skip", "debug", "off")
    documented = re.findall(r"^\| `SAFEOPS_(\w+)`", (ROOT / "docs" / "settings.md").read_text(), re.MULTILINE)
    assert public(documented).lower() == names


def test_op_names():
    promised = (
        "index_put index gather gather_nd scatter scatter_add scatter_reduce index_select index_add index_copy "
        "index_fill take put masked_scatter embedding embedding_bag one_hot nll_loss cross_entropy "
        "binary_cross_entropy binary_cross_entropy_with_logits multinomial roi_align roi_pool ps_roi_align "
        "ps_roi_pool ctc_loss nms batched_nms multiclass_nms matrix_nms nonzero masked_select bernoulli poisson "
        "normal repeat_interleave max_unpool multi_margin_loss multilabel_margin_loss segment_reduce grid_sample "
        "pack_padded_sequence sparse_coo_tensor sparse_compressed_tensor _grouped_mm _assert_async schedule "
        "fractional_max_pool"
    )
    assert sorted(catalog.OPS) == sorted(promised.split())


def test_commands_and_flags(capsys):
    flags = {}
    for command in _cli._COMMANDS:
        with pytest.raises(SystemExit):
            _cli.main([command, "--help"])
        flags[command] = " ".join(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags == FLAGS
