"""What needs a process of its own: orders of import, other libraries' patches, and calls that corrupt memory."""

import json
import os
import textwrap

import pytest

from tests.process import output_of, run_script

STATE = """
def state():
    try:
        paddle.nn.functional.embedding(paddle.to_tensor([3]), paddle.ones([3, 1]))
    except ValueError as error:
        return "on" if type(error).__module__ == "safeops" else "off"
"""
TOGGLES = """
import safeops
seen = [state()]
for toggle in (safeops.enable, safeops.enable, safeops.disable, safeops.disable, safeops.enable):
    toggle()
    seen.append(state())
print(*seen, *{reason for reason in safeops._core.runtime.state.state.status.values()})
"""


@pytest.mark.parametrize(
    ("start", "first"),
    [
        ("import safeops.auto; import paddle", "on"),
        ("import paddle; import safeops.auto", "on"),
        ("import safeops; safeops.enable(); safeops.disable(); import paddle", "off"),
    ],
)
def test_every_order_of_import_enable_and_disable(tmp_path, start, first):
    process = run_script(tmp_path, f"{start}\n{STATE}{TOGGLES}")
    assert output_of(process).split() == [first, "on", "on", "off", "off", "on", "None"]
    assert "SafeOpsWarning" not in process.stderr


def test_earlier_aliases_are_guarded_and_other_libraries_keep_their_patches(tmp_path):
    source = """
        import copy, pickle
        import paddle
        from paddle import gather, index_put
        import safeops

        def patch(label):
            for owner, name in zip((paddle._C_ops, paddle.Tensor, type(optimizer)), ("gather", "__getitem__", "step")):
                def theirs(*args, original=getattr(owner, name), **kwargs):
                    calls.append(label)
                    return original(*args, **kwargs)
                setattr(owner, name, theirs)

        calls, x, i = [], paddle.ones([3]), paddle.to_tensor([1])
        optimizer = paddle.optimizer.Adam(parameters=paddle.nn.Linear(1, 1).parameters())
        patch("before")
        safeops.enable()
        patch("after")
        for refused in lambda: gather(x, i + 2), lambda: index_put(x, (i + 2,), x[:1]), lambda: x[i + 2]:
            try:
                refused()
            except safeops.BadIndexError as error:
                print(error.op)
        for toggle in safeops.enable, safeops.disable:
            toggle()
            calls.clear()
            gather(x, i), x[i], optimizer.step()
            print(calls == ["after", "before"] * 3)
        print(pickle.loads(pickle.dumps(paddle.vision.ops.nms)) is copy.deepcopy(paddle.vision.ops.nms))
    """
    assert output_of(run_script(tmp_path, source)).split() == ["gather", "index_put", "index", "True", "True", "True"]


def test_a_kernel_that_has_moved_is_reported_and_the_rest_are_guarded(tmp_path):
    source = """
        import paddle
        del paddle._C_ops.multinomial, paddle._legacy_C_ops.multinomial
        import safeops.auto
        print(state())
    """
    process = run_script(tmp_path, STATE + textwrap.dedent(source))
    assert output_of(process).split() == ["on"]
    assert "safeops cannot guard paddle's multinomial (LookupError: paddle._C_ops has no multinomial)" in process.stderr


def test_a_single_module_of_legacy_kernels_is_guarded_as_in_paddle_2_3(tmp_path):
    """That release cannot be installed any more, so this lays the legacy kernels out as it did."""
    source = """
        import sys
        import paddle
        legacy = sys.modules["paddle._C_ops"] = paddle._legacy_C_ops
        sys.modules["paddle._legacy_C_ops"] = None
        import safeops
        safeops.enable()
        try:
            legacy.gather(paddle.ones([9, 2]), paddle.to_tensor([2]), None, "axis", 1, "overwrite", False)
        except safeops.BadIndexError as error:
            print(error.value, error.valid[1])
        try:
            legacy.lookup_table_v2(paddle.ones([3, 2]), paddle.to_tensor([-1]), "is_sparse", False, "padding_idx", -1)
        except safeops.BadIndexError as error:
            print(error.value, error.valid[1])
    """
    assert output_of(run_script(tmp_path, source)).split() == ["2", "2", "-1", "3"]


def test_a_deferred_fault_with_no_sync_point_fails_the_process(tmp_path):
    source = "import safeops.auto, paddle; paddle.ones([3])[paddle.to_tensor([3])]; print('ran on')"
    process = run_script(tmp_path, source, SAFEOPS_MODE="defer")
    assert (process.returncode, process.stdout) == (1, "ran on\n")
    assert "index 3 at indices[0][0]" in process.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="one import of Paddle serves every call only through fork")
def test_without_safeops_each_bad_call_fails_crashes_or_goes_out_of_bounds(tmp_path):
    source = """
        import json, os, signal
        import paddle
        from tests.backends.paddle.calls import CALLS, table

        paddle.disable_signal_handler()
        fates = {}
        for name, call in CALLS.items():
            if not os.fork():
                signal.alarm(10)
                try:
                    call.function(table(), 3)
                except (ValueError, IndexError):
                    os._exit(1)
                os._exit(0)
            fates[name] = "refused" if os.waitstatus_to_exitcode(os.wait()[1]) == 1 else "unchecked"
        x = paddle.zeros([2, 3])
        x[paddle.to_tensor([0]), paddle.to_tensor([3])] = 9.0
        overhang = paddle.to_tensor([[False] * 3 + [True]])
        y = paddle.index_put(paddle.zeros([2, 3]), (overhang,), paddle.to_tensor([9.0]))
        print(json.dumps([fates, x.tolist(), y.tolist()]))
    """
    fates, by_index, by_mask = json.loads(output_of(run_script(tmp_path, source)))
    assert by_index == by_mask == [[0, 0, 0], [9, 0, 0]]  # column 3 of row 0
    assert fates["index_put"] == fates["index_put_"] == fates["x[tensor] = v"] == "unchecked"
    # safeops leaves these to their CPU kernels, so those must check.
    trusted = ("gather_nd", "one_hot", "cross_entropy", "nll_loss")
    assert {fate for name, fate in fates.items() if name.removeprefix("legacy ").startswith(trusted)} == {"refused"}
