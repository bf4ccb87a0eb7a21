"""`SAFEOPS_DUMP`: what a dump holds, in each mode and within its caps."""

import gc
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._backends import backend_of
from safeops._core.evidence import arguments, dumps
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state
from tests.evidence.kit import opened, refuse, replay, suspect

MIB = 2**20


def only_dump(folder):
    (path,) = folder.iterdir()
    return path


def headline(error):
    return f"safeops.{type(error).__name__}: {str(error).splitlines()[0]}"


def read_deferred(mode):
    """The pending fault. `skip` keeps it for the optimizer's vote."""
    return sync_points.take(sync_points.pending(votes=mode == "skip"))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("mode", ["raise", "defer", "skip"])
def test_a_dump_holds_the_call_as_it_was_though_its_buffers_are_reused(folder, device, mode, on_device):
    place = device if on_device else "cpu"
    scores = torch.arange(6.0).reshape(2, 3).to(place).requires_grad_()
    labels = torch.tensor([1, 7]).to(place)
    state.rank, state.step = 2, 40
    safeops.enable(mode=mode, dump=folder)
    try:
        F.cross_entropy(scores, labels)
        labels.zero_()
        scores.data.zero_()
        error = read_deferred(mode)
    except safeops.BadIndexError as raised:
        error = raised
    path = only_dump(folder)
    assert str(path) in str(pickle.loads(pickle.dumps(error)))
    manifest, values, inputs = opened(path)
    assert (manifest["op"], manifest["rank"], manifest["step"]) == ("cross_entropy", 2, 40)
    assert [manifest["rule"][name] for name in ("kind", "low", "high", "ignore")] == ["label", 0, 3, [-100]]
    assert values.tolist() == inputs["args[1]"].tolist() == [1, 7]
    assert inputs["args[0]"].tolist() == [[0, 1, 2], [3, 4, 5]]
    status, output, _ = replay(path)
    assert status == 1 and headline(error) in output


CALLS = {
    "falling offsets": lambda on: F.embedding_bag(on([0, 1, 2]), on([[1.0]] * 3), on([0, 2, 1])),
    "a short source": lambda on: on([0.0, 0.0]).masked_scatter(on([True, True]), on([1.0])),
    "nothing to draw": lambda on: torch.multinomial(on([[1.0, 0.0], [0.0, 0.0]]), 1),
    "a transposed index": lambda on: on([[0.0] * 2] * 2).gather(0, on([[0, 9], [1, 1]]).t()),
    "an expanded index": lambda on: on([[0.0] * 2] * 2).gather(0, on([[0], [9]]).expand(2, 2)),
    "bfloat16": lambda on: F.binary_cross_entropy(on([0.5, 2.0]).bfloat16(), on([0.0, 1.0]).bfloat16()),
    "a NaN input": lambda on: safeops.safe_loss(lambda batch: on(0.0))({"x": on([1.0, float("nan")]), "name": "a"}),
    "an infinite loss": lambda on: safeops.safe_loss(lambda x: x.log().sum())(on([0.0])),
}


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("name", CALLS)
def test_replay_gives_the_original_error_for_every_form_of_rule(folder, device, name, mode):
    with pytest.raises(safeops.BadInputError) as caught, safeops.guard(mode=mode, dump=folder):
        CALLS[name](lambda values: torch.tensor(values).to(device))
    status, output, _ = replay(folder / "dump-01.npz")
    assert status == 1 and headline(caught.value) in output


def test_a_loss_dumps_its_arguments_of_any_framework_and_pickles_nothing(folder):
    class Hostile:
        def __repr__(self):
            raise AssertionError

    others = (torch.ones(2), {"path": "a.jpg", "model": Hostile()}, np.array([{}]), torch.eye(2).to_sparse(), 0.5)
    refuse([0, 3], *others, dump=folder)
    manifest, values, inputs = opened(only_dump(folder))
    assert values.tolist() == [0, 3]
    assert {name: array.tolist() for name, array in inputs.items()} == {"others[0]": [1, 1]}
    assert [entry["text"] for entry in manifest["inputs"][2:]] == [
        *("float32 on cpu", "'a.jpg'", "<Hostile>", "<ndarray>", "float32 on cpu", "0.5")
    ]


def test_a_long_list_does_not_crowd_out_the_tensors(folder):
    refuse(np.array([3]), ["a.jpg"] * 5000, np.arange(2), dump=folder)
    manifest, _, inputs = opened(only_dump(folder))
    assert len(manifest["inputs"]) == 256 and set(inputs) == {"labels", "others[1]"}
    assert replay(only_dump(folder))[0] == 1


def test_a_container_that_holds_itself_does_not_cost_the_dump():
    loop = []
    loop.append(loop)
    named = arguments.listed(backend_of, ((np.ones(2), loop), {}))
    assert [(item.name, item.shape) for item in named] == [("args[0]", (2,))]


def test_the_smallest_inputs_are_saved_until_the_size_cap_is_reached(folder):
    sizes = [40 * MIB, 1000, 30 * MIB, 31 * MIB]
    refuse(np.array([3]), *(np.zeros(size, np.uint8) for size in sizes), dump=folder)
    path = only_dump(folder)
    assert 61 * MIB < path.stat().st_size <= 64 * MIB
    assert set(opened(path)[2]) == {"labels", "others[1]", "others[2]", "others[3]"}
    status, output, _ = replay(path)
    assert status == 1 and f"uint8 on cpu, shape [{40 * MIB}]: not saved" in output


def test_checked_values_over_the_cap_are_saved_from_the_first_offender_on(folder):
    labels = np.zeros((9, MIB), np.int64)
    labels[2, 5] = labels[8, 0] = 3
    error = refuse(labels, dump=folder)
    assert only_dump(folder).stat().st_size < 9 * MIB
    status, output, _ = replay(only_dump(folder))
    assert status == 1 and headline(error) in output and "at labels[2, 5]" in output


def test_a_full_folder_warns_once_keeps_the_first_dumps_and_is_used_again_when_cleared(folder):
    with pytest.warns(safeops.SafeOpsWarning, match="holds 20 already") as warned:
        errors = [refuse(np.array([3 + number]), dump=folder) for number in range(25)]
    assert len(warned) == 1
    assert [opened(path)[1].item() for path in sorted(folder.iterdir())] == list(range(3, 23))
    assert ["saved" in str(error) for error in errors] == [True] * 20 + [False] * 5
    (folder / "dump-07.npz").unlink()
    assert "dump-07.npz" in str(refuse(np.array([3]), dump=folder))


def test_a_dump_has_no_name_until_it_is_whole(folder, monkeypatch):
    seen, write = [], dumps._write

    def interrupted(*parts):
        write(*parts)
        seen.extend(folder.glob("*.npz"))
        raise KeyboardInterrupt

    monkeypatch.setattr(dumps, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        refuse(np.array([3]), dump=folder)
    assert seen == list(folder.iterdir()) == []


def test_a_suspect_is_not_dumped(folder):
    safeops.enable(dump=folder)
    with pytest.warns(safeops.SafeOpsWarning):
        suspect()
    assert not folder.exists()


def test_dumping_adds_no_host_sync_to_a_clean_deferred_step(folder, simulate):
    table, ids = torch.ones(5, 2, device="npu"), torch.tensor([1, 2]).to("npu")
    syncs = []
    for dump in (None, folder):
        safeops.enable(mode="defer", dump=dump)
        simulator = simulate()
        before = simulator.syncs
        for _ in range(5):
            F.embedding(ids, table)
        syncs.append(simulator.syncs - before)
        safeops.check()
        syncs.append(simulator.syncs - before)
    assert syncs == [0, 1, 0, 1] and not folder.exists()


def bytes_on(device):
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.device == device]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def test_copies_stay_within_their_allowance_and_a_later_fault_still_replays(folder, device, monkeypatch):
    monkeypatch.setattr(arguments, "_COPY_BYTES", 2 * MIB)
    monkeypatch.setattr("safeops._core.runtime.records._MOST_VALUES", 0)  # the record has an allowance of its own
    table, ids = torch.ones(5, 2, device=device), torch.zeros(2**13, dtype=torch.int64, device=device)
    safeops.enable(mode="defer", dump=folder)
    before = bytes_on(device)
    for _ in range(100):  # 6 MiB of ids
        F.embedding(ids, table)
    assert MIB < bytes_on(device) - before <= 2 * MIB
    F.embedding(torch.tensor([0, 0, 6, 7] * 2**12).to(device), table)
    with pytest.raises(safeops.BadIndexError) as caught:
        safeops.check()
    status, output, _ = replay(only_dump(folder))
    assert status == 1 and headline(caught.value) in output and "Only 1 of these values" in output
    assert bytes_on(device) - before < 1000


def test_a_copy_outlasts_the_folding_of_waiting_checks(folder, device, monkeypatch):
    monkeypatch.setattr("safeops._core.runtime.records._MOST_CHECKS", 4)
    safeops.enable(mode="defer", dump=folder)
    for last in (0, 0, 9, 0, 0, 0, 0, 0, 0):
        F.embedding(torch.tensor([1, last]).to(device), torch.ones(5, 2, device=device))
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert opened(only_dump(folder))[1].tolist() == [1, 9]


def test_a_device_that_cannot_copy_still_trains_and_dumps_the_offender(folder, device, monkeypatch):
    def out_of_memory(self, tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("safeops._core.runtime.records.DeviceOps.copy", out_of_memory)
    with pytest.raises(safeops.BadIndexError), safeops.guard(mode="defer", dump=folder):
        F.embedding(torch.tensor([1, 9]).to(device), torch.ones(5, 2, device=device))
    assert opened(only_dump(folder))[1].tolist() == [9]
