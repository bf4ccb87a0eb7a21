"""A write that is refused later changes nothing meanwhile, and a valid one is unchanged."""

import pytest
import torch

import safeops


def values(cache, *shape):
    return torch.full(shape, 7.0, device=cache.device)


def across(index):
    return index[:, None].expand(2, 3)


WRITES = {
    "subscript": lambda c, i: c.__setitem__(i, values(c, 2, 3)),
    "subscript, a number": lambda c, i: c.__setitem__(i, 7.0),
    "subscript, two indices": lambda c, i: c.__setitem__((i, i.clamp(0, 1)), values(c, 2)),
    "subscript, after a slice": lambda c, i: c.T.__setitem__((slice(None), i), values(c, 2)),
    "index_put_, adding": lambda c, i: c.index_put_((i,), values(c, 3), accumulate=True),
    "index_copy_": lambda c, i: c.index_copy_(0, i, values(c, 2, 3)),
    "index_add_": lambda c, i: c.index_add_(0, i, values(c, 2, 3), alpha=2),
    "index_fill_": lambda c, i: c.index_fill_(-2, i, 7),
    "index_fill_, a tensor": lambda c, i: c.index_fill_(0, i, values(c)),
    "index_reduce_": lambda c, i: c.index_reduce_(0, i, values(c, 2, 3), "prod"),
    "scatter_": lambda c, i: c.scatter_(0, across(i), values(c, 3, 4)),
    "scatter_, a number": lambda c, i: c.scatter_(0, across(i), 7),
    "scatter_, times a number": lambda c, i: c.scatter_(0, across(i), 7, reduce="multiply"),
    "scatter_add_": lambda c, i: c.scatter_add_(0, across(i), values(c, 2, 3)),
    "amin": lambda c, i: c.scatter_reduce_(0, across(i), values(c, 2, 3), "amin", include_self=False),
    "mean": lambda c, i: c.scatter_reduce_(0, across(i), values(c, 2, 3), "mean"),
    "sum of the new": lambda c, i: c.scatter_reduce_(0, across(i), values(c, 2, 3), "sum", include_self=False),
    "put_": lambda c, i: c.put_(i, values(c, 1, 2)),
}


def fresh(place):
    return torch.arange(12.0).reshape(4, 3).to(place)


def assert_only_a_valid_write_lands(write, stock, place):
    expected, cache = fresh("cpu"), fresh(place)
    good, bad = torch.tensor([1, 2]), torch.tensor([0, 99])
    stock(expected, good)
    write(cache, good.to(place))
    with pytest.raises(safeops.BadIndexError, match="99"):
        write(cache, bad.to(place))
        safeops.check()
    assert cache.tolist() == expected.tolist()


@pytest.mark.parametrize("form", WRITES)
def test_a_refused_write_changes_nothing(place, form):
    with pytest.raises((IndexError, RuntimeError)):
        WRITES[form](fresh("cpu"), torch.tensor([0, 99]))
    safeops.enable(mode="defer")
    assert_only_a_valid_write_lands(WRITES[form], WRITES[form], place)


@pytest.mark.parametrize("form", WRITES)
def test_a_write_adds_no_wait(simulate, form):
    simulator, cache, index = simulate(), fresh("npu"), torch.tensor([1, 2]).to("npu")
    safeops.enable(mode="async", disable="ascend-index-put")  # that patch's rewrite waits for its trial
    WRITES[form](cache, index)
    assert simulator.syncs == 0


def test_nor_does_one_land_in_compiled_code():
    def write(cache, index):
        for form in ("subscript", "index_copy_", "index_fill_", "scatter_, a number", "scatter_add_", "mean"):
            WRITES[form](cache, index)

    torch._dynamo.reset()
    safeops.enable(mode="defer")
    assert_only_a_valid_write_lands(torch.compile(write, fullgraph=True), write, "cpu")


def test_a_device_that_lacks_the_reading_kernel_is_spared_too(simulate):
    simulate(missing=["gather"])
    safeops.enable(mode="defer")
    assert_only_a_valid_write_lands(WRITES["scatter_"], WRITES["scatter_"], "npu")
