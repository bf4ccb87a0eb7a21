"""A write that is refused later changes nothing meanwhile, and a valid one is unchanged."""

import numpy as np
import paddle
import pytest

import safeops

# Even unguarded, Paddle 2.6 loses an in-place `index_put` on the simulated device.
pytestmark = pytest.mark.current


def sevens(cache):
    return paddle.full([2, 3], 7, cache.dtype)


WRITES = {
    "subscript": lambda c, i: c.__setitem__(i, sevens(c)),
    "subscript, a list": lambda c, i: c.__setitem__(i.tolist(), 7),
    "index_put_": lambda c, i: c.index_put_((i,), sevens(c)),
    "index_add_": lambda c, i: c.index_add_(i, 0, sevens(c)),
    "scatter_": lambda c, i: c.scatter_(i, sevens(c)),
    "put_along_axis_": lambda c, i: c.put_along_axis_(i.unsqueeze(1), sevens(c), 0),
}


def fresh(dtype="float32"):
    return paddle.to_tensor(np.arange(12).reshape(4, 3).astype(dtype))


def assert_only_a_valid_write_lands(write, dtype):
    expected, cache = fresh(dtype), fresh(dtype)
    write(expected, paddle.to_tensor([1, 2]))
    safeops.enable(mode="defer")
    write(cache, paddle.to_tensor([1, 2]))
    write(cache, paddle.to_tensor([0, 99]))
    with pytest.raises(safeops.BadIndexError, match="99"):
        safeops.check()
    assert cache.tolist() == expected.tolist() != fresh(dtype).tolist()


@pytest.mark.parametrize("form", WRITES)
def test_a_refused_write_changes_nothing(anywhere, form):
    assert_only_a_valid_write_lands(WRITES[form], "float32")


def test_nor_does_one_that_the_device_cannot_take_back(device):
    assert_only_a_valid_write_lands(WRITES["subscript"], "int16")


@pytest.mark.parametrize("form", ["subscript", "index_put_", "index_add_", "scatter_"])
def test_a_valid_write_keeps_its_gradient(device, form):
    def gradient():
        table = paddle.to_tensor(fresh().numpy(), stop_gradient=False)
        cache = table * 2
        WRITES[form](cache, paddle.to_tensor([1, 2]))
        return paddle.grad((cache * cache).sum(), table)[0].tolist()

    stock = gradient()
    safeops.enable(mode="defer")
    assert gradient() == stock
