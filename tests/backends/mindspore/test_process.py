"""What needs a fresh process: the order of import and enable, other patchers, and the examples."""

import pytest

from tests.process import ROOT, output_of, run_python, run_script

PROBE = """
    import numpy as np

    def refused():
        import mindspore as ms, safeops
        values = ms.Tensor(np.zeros((2, 2), np.float32))
        try:
            # Unguarded, this writes into the next row.
            ms.ops.TensorScatterUpdate()(values, ms.Tensor([[0, 2]], ms.int32), values[0, :1]).asnumpy()
        except safeops.BadIndexError:
            return True
        return False
"""
TOGGLE = """
    safeops.disable()
    assert not refused()
    safeops.enable()
    safeops.enable()
    assert refused()
    assert sum(event.count for event in safeops.events()) >= 1
"""
ORDERS = {
    "auto first": "import safeops.auto, sys; assert 'mindspore' not in sys.modules; assert refused()",
    "mindspore first": "import mindspore, safeops; assert not refused(); safeops.enable(); assert refused()",
    "disabled before the import": "import safeops.auto; safeops.disable(); assert not refused()",
}


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_of_import_enable_and_disable(order, tmp_path):
    process = run_script(tmp_path, f"{PROBE}\n    {ORDERS[order]}\n{TOGGLE}", cold=order != "mindspore first")
    output_of(process)
    assert "cannot guard" not in process.stderr


def test_a_loss_decorated_before_the_import_is_checked_in_compiled_code(tmp_path):
    source = """
        import sys, safeops

        @safeops.safe_loss(labels=lambda scores, labels: labels, num_classes=lambda scores, labels: scores.shape[1])
        def loss(scores, labels):
            return scores.sum()

        assert "mindspore" not in sys.modules
        import mindspore as ms

        @ms.jit
        def step(scores, labels):
            return loss(scores, labels)

        try:
            step(ms.Tensor([[1.0, 2.0]]), ms.Tensor([2]))
        except safeops.BadIndexError as error:
            print(error.value, error.where)
    """
    process = run_script(tmp_path, source)
    assert output_of(process).endswith("2 train.py:13\n")
    assert "[ERROR]" not in process.stderr
    assert "[WARNING] ANALYZER" not in process.stderr


def test_other_libraries_keep_their_patches_and_early_imports_are_guarded(tmp_path):
    source = """
        import functools, pickle
        import mindspore as ms, numpy as np, pytest, safeops
        from mindspore.ops import cross_entropy, gather

        seen = []

        def patch(owner, name, label):
            original = getattr(owner, name)

            @functools.wraps(original)
            def theirs(*args, **kwargs):
                seen.append(label)
                return original(*args, **kwargs)

            setattr(owner, name, theirs)

        patch(ms.ops.Gather, "__call__", "before")
        safeops.enable()
        patch(ms.ops.Gather, "__call__", "after")
        patch(ms.nn.Cell, "__call__", "base class")
        values, labels = ms.Tensor(np.zeros((1, 2), np.float32)), ms.Tensor([2], ms.int32)
        for call in (lambda: gather(values, labels, 1), lambda: cross_entropy(values, labels)):
            with pytest.raises(safeops.BadIndexError):
                call()
        assert pickle.loads(pickle.dumps(ms.ops.nll_loss)).__name__ == "nll_loss"
        optimizer = ms.nn.SGD([ms.Parameter(values, name="weight")], 0.1)
        for switch in (safeops.enable, safeops.disable):
            switch()
            seen.clear()
            gather(values, labels - 1, 1)
            optimizer((values,))
            assert seen == ["after", "before", "base class"], seen
    """
    output_of(run_script(tmp_path, source))


def test_a_private_hook_that_has_moved_skips_its_patch_and_no_other(tmp_path):
    source = """
    import sys, mindspore as ms, safeops
    module = sys.modules.get("mindspore.graph.api") or sys.modules["mindspore.common.api"]
    del module._CellGraphExecutor
    safeops.enable()
    assert refused()
    weight = ms.Parameter(ms.Tensor([1.0]), name="weight")
    ms.nn.SGD([weight], 0.5)((ms.Tensor([1.0]),))
    assert weight.asnumpy() == 0.5
    """
    process = run_script(tmp_path, PROBE + source)
    output_of(process)
    assert "cannot guard mindspore's compiled code" in process.stderr


def test_the_compilation_cache_never_holds_checks_and_never_takes_them_away(tmp_path):
    source = """
        import safeops.auto
        import mindspore as ms, numpy as np
        from mindspore import nn
        ms.set_context(mode=ms.GRAPH_MODE, enable_compile_cache=True, compile_cache_path="cache")
        layer = nn.Dense(2, 2)
        loss = nn.WithLossCell(layer, nn.SoftmaxCrossEntropyWithLogits(sparse=True))
        step = nn.TrainOneStepCell(loss, nn.SGD(layer.trainable_params(), 0.1)).set_train()
        try:
            print(step(ms.Tensor(np.ones((1, 2), np.float32)), ms.Tensor([2], ms.int32)).asnumpy())
        except safeops.BadIndexError:
            print("refused")
        assert ms.get_context("enable_compile_cache")
    """

    def cached():
        return {path: path.read_bytes() for path in tmp_path.glob("cache/**/*.mindir")}

    assert output_of(run_script(tmp_path, source, cold=True, SAFEOPS_DISABLE="compiled")).endswith("0.]\n")
    before, process = cached(), run_script(tmp_path, source, cold=True)
    assert output_of(process).endswith("refused\n")
    assert "compilation cache is not used" in process.stderr
    assert before
    assert cached() == before


def test_the_schedule_example():
    process = run_python(ROOT / "examples" / "mindspore_schedule.py")
    lines = output_of(process).splitlines()
    assert lines[:3] == ["step -1: rate 0.4", "step 0: rate 0.4", "step 1: rate 0.2"]
    assert "SGD.learning_rate: step 3 is past the end of a schedule of 3 steps" in process.stdout
    assert "step -1 was read" in process.stderr


def test_the_labels_example():
    output = output_of(run_python(ROOT / "examples" / "mindspore_labels.py"))
    assert "padded labels: loss" in output
    assert "label 2.0 at labels[0, 1] is not a whole number in [0, 2)" in output
    assert "NaN at targets[0, 0, 2]" in output


@pytest.mark.parametrize("steps", [3, 5])
def test_a_compiled_job_with_a_list_of_rates_exits_with_its_own_status(tmp_path, steps):
    source = f"""
        import safeops.auto
        import mindspore as ms, numpy as np
        from mindspore import nn

        ms.set_context(mode=ms.GRAPH_MODE)
        net, x = nn.Dense(2, 2), ms.Tensor(np.ones((1, 2), np.float32))
        optimizer = nn.AdamWeightDecay(net.trainable_params(), learning_rate=[0.1, 0.2, 0.3])
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
        for _ in range({steps}):
            step(x, x)
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, "past the end of a schedule" in done.stderr) == (int(steps > 3), steps > 3)
