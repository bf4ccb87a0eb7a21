"""What `simulate` does to a process, from import to exit."""

from tests.process import output_of, run_python, run_script


def test_importing_loads_no_framework_and_a_missing_torch_is_explained():
    source = """
import sys, safeops.testing
print({"torch", "mindspore", "paddle"} & set(sys.modules))
sys.modules["torch"] = None  # makes the import fail
safeops.testing.simulate()
"""
    process = run_python("-c", source, cold=True)
    assert process.stdout == "set()\n"
    assert "ConfigError: the simulated device needs torch" in process.stderr


def test_a_device_of_another_name_works_and_exits_cleanly_straight_after_backward(tmp_path):
    source = """
        import os, sys
        from safeops import ConfigError
        from safeops.testing import simulate

        for name in ("cuda", "cpu", "nn", "my device", ""):
            try:
                simulate(name)
            except ConfigError:
                print("refused")
        simulate("mlu", missing=["torchvision::deform_conv2d"])

        import torch

        # These two keep autograd's thread from tidying up before the interpreter shuts down.
        sys.setswitchinterval(5)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        layer = torch.nn.Linear(3, 3).to("mlu")
        print(layer.weight.device, flush=True)
        layer(torch.ones(2, 3, device="mlu")).sum().backward()
    """
    process = run_script(tmp_path, source, cold=True)
    assert output_of(process).split() == ["refused"] * 5 + ["mlu:0"]
    assert process.stderr == ""


def test_the_device_can_be_added_after_a_backward_pass(tmp_path):
    source = """
        import torch
        from safeops.testing import simulate

        leaf = torch.ones(1, requires_grad=True)
        (leaf * 2).backward()
        simulate()
        (leaf.to("npu") * 3).cpu().backward()
        print(leaf.grad.item())
    """
    assert output_of(run_script(tmp_path, source)) == "5.0\n"
