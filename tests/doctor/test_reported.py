"""Each log in reported/ gets the diagnosis that its report ended with."""

from pathlib import Path

import pytest

from tests.doctor.answers import first_step

LOGS = Path(__file__).with_name("reported")
ARGUMENTS = "Check the kernel's arguments"
RUN = "`safeops run COMMAND`"

# log: words of the first step, and then words that must come before the steps
ANSWERS = {
    "ascend_after_a_fallback_warning": ("ASCEND_LAUNCH_BLOCKING=1", "vector core"),
    "ascend_cast_no_binary": ("kernels package", "Quote EZ9999: Op Cast does not has any binary.", "aclnnCast"),
    "ascend_garbage_id": (RUN, "garbage memory", "[0, 203136)"),
    "ascend_memory_at_start": ("npu-smi", "Vendor Possible Cause: Available memory is insufficient. Solution:"),
    "ascend_plog": ("ASCEND_LAUNCH_BLOCKING=1", "vector core"),
    "ascend_refused_scale": ("cast its input", "Quote EZ1001: Tensor scale not implemented for DT_FLOAT16"),
    "ascend_without_bfloat16": ("cast its input", "DT_BFLOAT16", "model.py:86"),
    "assert_text_not_kept": ("CUDA_LAUNCH_BLOCKING=1 safeops run", "My Drive/job/utils.py:267"),
    "asserts_in_a_string": (RUN, "failed. Op `gather`"),
    "bitsandbytes_launch_size": ("an empty one", "A kernel of bitsandbytes (ops.cu:117)"),
    "blocking_after_an_extension": (RUN, "or in an extension's kernel just before it"),
    "cann_does_not_start": ("Python packages", "500001"),
    "cpu_lacks_an_instruction": ("lscpu", "SIGILL"),
    "cudnn_refuses_a_shape": ("smaller batch", "The values do not matter"),
    "error_in_a_named_kernel": (ARGUMENTS, "Kernel ms_deformable_col2im_cuda", "train.py:209"),
    "extension_checks_its_launch": (ARGUMENTS, "A kernel of mmdet (roi_pool_kernel.cu:155)"),
    "extension_on_another_gpu": ("on the current device", "convolution.cu:259"),
    "flash_attention_backward": ("cu_seqlens", "flash_attn_cuda.bwd, a kernel of flash attention", "tune.py:51"),
    "flash_attention_bad_image": ("a build of flash attention", "flash_attn_gpu.varlen_fwd"),
    "flash_attention_inside_xformers": ("a build of flash attention", "flash_fwd_launch_template.h:167"),
    "gpu_lost_on_pcie": ("Restart the machine", "a fault of the hardware"),
    "inductor_backward": ("TORCH_COMPILE_DISABLE=1", "triton_poi_fused__to_copy_0, a Triton kernel of Inductor"),
    "kernel_below_its_error": (ARGUMENTS, "three_interpolate_kernel_wrapper, a kernel of pointnet2"),
    "label_past_the_classes": (RUN, "Op `cross_entropy`"),
    "metal_buffer": ("PYTHONFAULTHANDLER=1", "Metal"),
    "mindspore_gather_nd": (RUN, "Op `gather_nd`", "[1, 409600]", "train.py:243"),
    "mindspore_getnext_timeout": ("Loop over the dataset", "Quote GetNext error may be caused by", "train.py:240"),
    "mindspore_late_reshape": ("SAFEOPS_MODE=debug", "Trust neither"),
    "mindspore_without_cann": ("set_env.sh", "a fault of the installation"),
    "nccl_under_ray": ("NCCL_DEBUG=WARN", "NCCL"),
    "paddle_assert_on_three_lines": (RUN, "The value was 20. The valid range is [0, 20).", "`one_hot`"),
    "paddle_exporters_traceback": ("CUDA_LAUNCH_BLOCKING=1", "Line E:/job/read.py:13", "Library paddleocr"),
    "paddle_garbage_id": (RUN, "garbage memory", "The valid range is [0, 40000)", "check.py:10"),
    "paddle_misprinted_bound": (RUN, "misprint", "`cross_entropy`"),
    "paddle_misprinted_index": (RUN, "misprinted", "[0, 7)"),
    "paddle_position_equals_rows": (RUN, "The value was 2050. The valid range is [0, 2050).", "position table"),
    "paddle_wheel_for_other_gpus": ("covers this GPU", "no kernels for this GPU"),
    "rasterizer_file_above_its_error": (ARGUMENTS, "rasterizer_impl.cu:298"),
    "rocm_kernel_name": (ARGUMENTS, "Kernel fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_ps_32x256, a kernel of aiter"),
    "sanitizer_outside_python": (ARGUMENTS, "Kernel soft_max_f32", "an offset overflowed"),
    "sanitizer_triton_moe": ("tl.int64", "fused_moe_kernel, a Triton kernel (fused_moe.py:175)", "32-bit offset"),
    "sglang_triton_in_a_pod": (ARGUMENTS, "_per_token_group_quant_8bit, a Triton kernel of SGLang"),
    "spconv_weights_on_host": ("weights must be on the same GPU", "implicit_gemm, a kernel of spconv", "demo.py:9"),
    "tensorflow_launch_failure": ("does not guard TensorFlow", "719"),
    "transformer_engine_under_ray": (ARGUMENTS, "cublas_gemm, a kernel of Transformer Engine", "train.py:80"),
    "triton_on_another_gpu": ("set_device", "the current device is another"),
    "triton_overflow_check": ("tl.int64", "valid input can cause it"),
    "unlisted_library_for_other_gpus": ("a build of FlashMLA", "flash_fwd_mla_kernel.h:678"),
    "vllm_all_reduce": ("--disable-custom-all-reduce", "custom_all_reduce.cuh:455"),
    "vllm_ascend_launch": ("ASCEND_LAUNCH_BLOCKING=1", "Quote RuntimeError: The Inner", "Op aclnnRmsNorm"),
    "worker_killed": ("more RAM", "SIGKILL", "train.py:19"),
    "xid_after_nvlink": ("another device", "NVLink"),
}
# What would mislead.
UNSAID = {
    "blocking_after_an_extension": ["CUDA_LAUNCH_BLOCKING"],
    "extension_checks_its_launch": ["SAFEOPS_FALLBACK", "call_hook"],
    "mindspore_getnext_timeout": ["safeops run"],
    "mindspore_late_reshape": ["ASCEND_LAUNCH_BLOCKING"],
    "paddle_exporters_traceback": ["export_model", "Python 3.7"],
    "paddle_garbage_id": ["added tokens", "SAFEOPS_FALLBACK"],
    "sanitizer_outside_python": ["safeops.checked", "safeops run", "compute-sanitizer COMMAND"],
    "tensorflow_launch_failure": ["safeops run", "Kernel "],
}


@pytest.mark.parametrize("log", sorted(LOGS.glob("*.log")), ids=lambda log: log.stem)
def test_a_log_gets_its_diagnosis(explain, log):
    step, *findings = ANSWERS[log.stem]
    status, output = explain(log)
    assert status == 1 and step in first_step(output), output
    assert [words for words in findings if words not in output.partition(" Next 1.")[0]] == [], output
    assert [words for words in UNSAID.get(log.stem, ()) if words in output] == [], output
