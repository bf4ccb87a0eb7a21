"""The simulated device fails in the ways that the other tests rely on."""

import paddle
import pytest
from paddle import to_tensor as T

import safeops
from safeops._backends.paddle.adapter import BACKEND
from safeops.testing._paddle import plugin
from tests.backends.paddle.calls import on_cpu


def rows():
    return paddle.gather(T([1.0, 2.0, 3.0]), T([2, 0])).tolist()


def test_a_defect_spoils_its_own_op_on_the_device_only(simulate):
    assert rows() == [3, 1]
    simulate(wrong=["gather"])
    assert (rows(), on_cpu(rows)) == ([4, 2], [3, 1])
    simulate(zeroed="gather")
    assert rows() == [0, 0]
    simulate(zeroed="scatter")
    assert rows() == [3, 1]


def test_a_fault_shows_late_and_lasts_until_a_reset(simulate):
    device, x = simulate(faulting=["gather"]), T([1.0])
    BACKEND.synchronize(device.name)
    paddle.gather(x, T([0]))
    for use in (x.numpy, lambda: x + 1, lambda: BACKEND.synchronize(device.name)):
        with pytest.raises(OSError, match="CustomDevice error"):
            use()
    device.reset()
    assert x.tolist() == [1]


def test_mistakes_in_setting_it_up_are_explained(simulate):
    with pytest.raises(safeops.ConfigError, match="Did you mean 'nonzero'"):
        simulate(wrong=["non_zero"])
    with pytest.raises(safeops.ConfigError, match="already simulates 'simdev'"):
        simulate("other")
    with pytest.raises(safeops.ConfigError, match="before `import paddle`"):
        plugin.load("other")
