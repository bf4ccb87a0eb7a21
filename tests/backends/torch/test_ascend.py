"""What depends on the chip. The simulated device is given an Ascend's name and mode, as torch_npu reports them."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops.testing._torch.host_call import Overload
from tests.backends.torch.calls import at, data


@pytest.fixture
def ascend(simulate, monkeypatch):
    def become(chip, jit_compile=False, **defects):
        monkeypatch.setattr(torch.npu, "get_device_name", lambda device=None: chip)
        monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: not jit_compile, raising=False)
        return simulate(**defects)

    return become


def write(key, dtype=torch.float32, shape=(4, 4, 4)):
    """Make the write on the device, compare it with the CPU's, and give the kinds of event that it added."""
    before = {(event.kind, event.count) for event in safeops.events()}
    results = []
    for device in ("cpu", "npu"):
        table = torch.zeros(shape, dtype=dtype, device=device)
        table[tuple(part.to(device) if torch.is_tensor(part) else part for part in key)] = 1
        results.append(table.tolist())
    assert results[0] == results[1]
    return [event.kind for event in safeops.events() if (event.kind, event.count) not in before]


PAIR, ALL = torch.tensor([2, 0]), slice(None)
MANY, MASK = torch.arange(101) % 4, torch.tensor([True, False, True, False])
# Whether aclnn_index_put_impl.cpp sends the call to the AI CPU on a 910B, on a 310B and on a 950.
WRITES = {
    "rows": (((PAIR,),), False, False, False),
    "adjacent indices": (((ALL, PAIR, PAIR),), False, False, False),
    "a mask": (((torch.eye(4, dtype=torch.bool),),), False, False, False),
    "many bools": (((MANY,), torch.bool), False, False, False),
    "a few int64": (((PAIR,), torch.int64), False, False, False),
    "many int8": (((MANY,), torch.int8), False, True, False),
    "many int64": (((MANY,), torch.int64), True, True, False),
    "long int64 rows": (((PAIR,), torch.int64, (4, 129)), True, True, False),
    "middling uint8 rows": (((PAIR,), torch.uint8, (4, 80)), True, True, False),
    "int64 columns": (((ALL, PAIR), torch.int64, (129, 4)), True, True, False),
    "broadcast indices": (((PAIR[:, None], PAIR),), True, True, False),
    "a mask broadcast with an index": (((MASK, PAIR[:1]),), True, True, False),
    "separated indices": (((PAIR, ALL, PAIR),), True, True, False),
    "float64": (((PAIR,), torch.float64), True, True, True),
    "int16": (((PAIR,), torch.int16), True, True, True),
}


@pytest.mark.parametrize(
    ("chip", "column"), [("Ascend910B3", 1), ("Ascend910_9382", 1), ("Ascend310B4", 2), ("Ascend950PR_9599", 3)]
)
def test_a_later_chip_has_only_its_ai_cpu_calls_rewritten(ascend, chip, column):
    simulator = ascend(chip)
    safeops.enable()
    for name, row in WRITES.items():
        simulator.reset()
        assert write(*row[0]) == ["rewrite"] * row[column], name
        assert ("aten::_index_put_impl_" in simulator._launches) != row[column], name


@pytest.mark.parametrize("chip", ["Ascend910A", "Ascend910B", "Ascend910ProB", "Ascend310P3", "Ascend990X", ""])
def test_an_earlier_or_unknown_chip_has_every_call_rewritten(ascend, chip):
    simulator = ascend(chip, faulting=["index_put"])
    with pytest.raises(RuntimeError, match="507018"):
        write((PAIR,))
    simulator.reset()
    safeops.enable()
    assert write((PAIR,)) == ["rewrite"]


def test_jit_compile_mode_is_read_at_each_call(ascend):
    safeops.enable()
    for jit_compile in (False, True, False):
        ascend("Ascend910B3", jit_compile)
        assert write((PAIR,)) == ["rewrite"] * jit_compile


def test_a_call_that_is_left_alone_is_still_checked(ascend):
    ascend("Ascend910B3")
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        torch.zeros(3, device="npu")[at("npu", 3)] = 1.0


def test_the_gradient_of_a_read_is_left_alone_too(ascend):
    simulator = ascend("Ascend910B3")
    with safeops.guard():
        data("npu", 3)[at("npu", 2)].sum().backward()
    assert (simulator._launches["aten::_index_put_impl_"], safeops.events()) == (1, [])


@pytest.mark.parametrize(("chip", "kinds"), [("Ascend310P3", ["fallback"]), ("Ascend910B3", []), ("Other NPU", [])])
def test_a_users_patch_reaches_only_its_chips(ascend, tmp_path, chip, kinds):
    (tmp_path / "mine.toml").write_text(
        'summary = "x"\nframework = "torch"\nops = ["index_put"]\ndevices = ["npu"]\nremedy = "cpu"\n'
        'chips = ["ascend310p*"]'
    )
    ascend(chip)
    safeops.enable(patches=tmp_path)
    assert write((PAIR,)) == kinds


def test_a_device_that_cannot_name_its_chip_keeps_the_remedy(simulate, monkeypatch):
    monkeypatch.delattr(type(torch.npu), "get_device_name")
    safeops.enable()
    assert write((PAIR,)) == ["rewrite"]


@pytest.fixture
def aclnn_kernels(monkeypatch):
    """`gather` and `one_hot` as aclnnGather.md and aclnnOneHot.md describe them."""
    own = Overload.call

    def call(op, named):
        if op.kernel == "aten::gather":
            index = named["index"]
            named = {**named, "index": index + (index < 0) * named["self"].shape[named["dim"]]}
        return own(op, named)

    def one_hot(labels, classes):
        return (labels[..., None] == torch.arange(classes, device=labels.device)).long()

    monkeypatch.setattr(Overload, "call", call)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("one_hot", one_hot, "PrivateUse1", allow_override=True)
        yield


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_what_an_ascend_documents_as_valid_is_accepted(ascend, aclnn_kernels, mode):
    ascend("Ascend910B3")
    table = torch.tensor([5.0, 6.0, 7.0], device="npu")
    with safeops.guard(mode=mode):
        assert table.gather(0, at("npu", -1)).tolist() == [5, 7]
        assert F.one_hot(torch.tensor([-1, 1, 2], device="npu"), 2).tolist() == [[0, 0], [0, 1], [0, 0]]
    with pytest.raises(safeops.BadIndexError, match=r"outside \[-3, 3\)"), safeops.guard(mode=mode):
        table.gather(0, at("npu", -4))


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_gather_with_a_gradient_does_not_count_from_the_end(ascend, aclnn_kernels):
    simulator = ascend("Ascend910B3")
    table = data("npu", 3)
    table.gather(0, at("npu", -1)).sum().backward()
    with pytest.raises(RuntimeError, match="op_name=ScatterAdd"):
        table.grad.cpu()
    simulator.reset()
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"outside \[0, 3\)"):
        table.gather(0, at("npu", -1))
    with torch.no_grad():
        assert table.gather(0, at("npu", -1)).tolist() == [0.25, 0.75]


@pytest.mark.parametrize("call", [lambda i: i.gather(0, i), lambda i: F.one_hot(i, 2)], ids=["gather", "one_hot"])
@pytest.mark.parametrize("runs_on", ["the host", "an unknown chip"])
def test_elsewhere_the_usual_range_holds(ascend, call, runs_on):
    if runs_on == "the host":
        ascend("Ascend910B3")
    safeops.enable(fallback="gather,one_hot" if runs_on == "the host" else None)
    with pytest.raises(safeops.BadIndexError, match=r"-1 at .* outside \[0, 2\)"):
        call(at("npu", -1))
