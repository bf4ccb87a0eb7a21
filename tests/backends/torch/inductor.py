"""Let Inductor compile for the simulated device. Its memory is the host's, so the C++ kernels can run on it."""

import functools

import torch
from torch._dynamo import device_interface
from torch._inductor.codegen import common, cpp, cpu_device_op_overrides, wrapper


class Wrapper(wrapper.PythonWrapperCodegen):
    @staticmethod
    def create(*args, **kwargs):
        return Wrapper()

    def _generate_kernel_call_helper(self, *args, device=None, **kwargs):
        super()._generate_kernel_call_helper(*args, device=torch.device("cpu"), **kwargs)


@functools.cache
def allow_simulated_device():
    device_interface.register_interface_for_device("npu", device_interface.CpuInterface)
    # Inductor takes any device that it does not know for one that runs Triton, as CUDA does.
    torch._inductor.config.cuda_backend = "cpp"
    if hasattr(torch._inductor.config, "loop_reindexing_after_fusion"):
        torch._inductor.config.loop_reindexing_after_fusion = False
    common.register_backend_for_device("npu", cpp.CppScheduling, Wrapper)
    common.register_device_op_overrides("npu", cpu_device_op_overrides.CpuDeviceOpOverrides())
