"""Every order of import, enable and disable, each in a process that has not seen torch."""

import json

import pytest

from tests.process import output_of, run_python, run_script

# The steps after the imports need no fresh process, so each import order goes on through all of them.
SCRIPT = """
import importlib, json, sys

def guarded():
    import torch, torchvision

    def refuses(call):
        try:
            call()
        except Exception as error:
            return type(error).__module__ == "safeops"
        return False

    half = torch.ones(1, 4).half(), torch.ones(1).half(), 0.5
    try:
        upcasts = len(torchvision.ops.nms(*half)) == 1
    except RuntimeError:
        upcasts = False
    answers = {refuses(lambda: torch.zeros(3).gather(0, torch.tensor([3]))), upcasts}
    assert len(answers) == 1
    return answers.pop()

for step in sys.argv[1:]:
    if step in ("enable", "disable"):
        getattr(importlib.import_module("safeops"), step)()
    else:
        importlib.import_module(step)
seen = [guarded()]
import safeops, torch
for step in (safeops.disable, safeops.disable, safeops.enable, safeops.enable, safeops.disable):
    step()
    seen.append(guarded())
assert torch.tensor([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]
print(json.dumps(seen))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("order", "guarded"),
    [
        ("safeops.auto torchvision", True),
        ("torchvision safeops.auto", True),
        # In these, the gates are installed at the same moments as in the others.
        pytest.param("torch safeops.auto torchvision", True, marks=pytest.mark.portable),
        pytest.param("safeops torchvision", False, marks=pytest.mark.portable),
        pytest.param("disable enable disable torchvision", False, marks=pytest.mark.portable),
        ("enable torch disable torchvision enable", True),
    ],
)
def test_any_order_of_import_enable_and_disable(tmp_path, order, guarded):
    is_cold = order.startswith(("safeops.auto", "enable", "disable"))  # torch then runs its import under our hooks
    seen = json.loads(output_of(run_script(tmp_path, SCRIPT, *order.split(), cold=is_cold)))
    assert seen == [guarded, False, False, True, True, False]


@pytest.mark.portable
def test_auto_imports_no_framework_and_not_numpy():
    code = "import sys, safeops.auto; print({'torch', 'mindspore', 'paddle', 'numpy'} & set(sys.modules))"
    assert output_of(run_python("-c", code, cold=True)) == "set()\n"


@pytest.mark.portable
def test_off_installs_nothing():
    code = "import sys, safeops.auto, torch; print([name for name in sys.modules if 'safeops._backends.' in name])"
    assert output_of(run_python("-c", code, cold=True, SAFEOPS_MODE="off")) == "[]\n"


def test_a_patch_that_cannot_be_installed_is_skipped_and_the_import_succeeds(tmp_path):
    process = run_script(
        tmp_path,
        """
        import torch
        del torch.optim.lr_scheduler.OneCycleLR
        import warnings
        warnings.simplefilter("error")
        import safeops.auto
        try:
            torch.zeros(3).gather(0, torch.tensor([3]))
        except safeops.BadIndexError:
            print("the rest works")
        """,
    )
    assert output_of(process) == "the rest works\n"
    assert "cannot guard torch's schedule (AttributeError" in process.stderr


@pytest.mark.portable
def test_the_guards_need_no_setuptools():
    code = "import sys, torch; sys.modules['pkg_resources'] = None; import safeops.auto"
    done = run_python("-c", f"{code}; torch.zeros(3).gather(0, torch.tensor([3]))")
    assert "BadIndexError: gather: index 3" in done.stderr


def test_an_unknown_torch_op_does_not_break_a_later_import():
    process = run_python("-c", "import safeops.auto, torch; print('imported')", SAFEOPS_FALLBACK="aten::cumsun")
    assert output_of(process) == "imported\n"
    assert "Did you mean 'aten::cumsum'" in process.stderr
