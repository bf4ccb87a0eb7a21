"""Messages, hints and errors, from NumPy values."""

import pickle

import numpy as np
import pytest

import safeops
from safeops._core.checks import messages, rules, violations
from safeops._core.runtime import location


def error_for(bounds, op="op", module=None):
    site = messages.Site(op, "cuda:0", location.locate(), module and messages.Layer(module, "Embedding"))
    found = (
        violations.examine(bound.rule, bound.values) for bound in (bounds if isinstance(bounds, list) else [bounds])
    )
    return messages.describe(site, next(filter(None, found)))


def table_id(values, argument, rows):
    return rules.Bound(rules.Rule("id", argument, 0, rows), values, values)


def probability(values, argument):
    return rules.Bound(rules.Rule("probability", argument, 0, 1), values, values)


def test_the_message_gives_the_value_the_place_and_a_hint():
    ids = np.zeros((2, 64), np.int64)
    ids[1, 2] = 50257
    error = error_for(table_id(ids, "input", 50257), "embedding", "transformer.wte")
    assert str(error).splitlines() == [
        "embedding: id 50257 at input[1, 2] is outside [0, 50257) (1 of 128 ids)",
        f"  at {error.where}, in transformer.wte (Embedding), on cuda:0",
        "  The id equals the table's size. If tokens were added, resize the embedding.",
    ]
    assert "test_messages.py:" in error.where


@pytest.mark.parametrize(
    ("bound", "op", "said"),
    [
        (table_id(np.arange(19)[None], "x", 16), "embedding", "the largest 18.*longer than the table's 16"),
        (table_id(np.array([3, -100]), "x", 16), "embedding", "padding"),
        (rules.label(np.array([1, -1]), "t", 5, (-100,)), "cross_entropy", "pass ignore_index=-1"),
        (rules.label(np.array([1.0, -1.0]), "t", 5, floating=True), "safe_loss", r"pass ignore=\(-1,\)"),
        (rules.label(np.array([255], np.uint8), "t", 2, (-100,)), "cross_entropy", "0/255"),
        (rules.index(np.array([-1]), "i", 4, negative=False), "gather", "does not count from the end"),
        (rules.index(np.array([0]), "i", 0, negative=True), "gather", "is empty"),
        (probability(np.array([1.0000001], np.float32), "input"), "bce", r"value 1\.0000001.*round"),
        (probability(np.array([np.nan]), "input"), "bce", "NaN.*diverged"),
        (rules.weights(np.array([[1.0, 0], [0, 0]]), "input"), "multinomial", r"input\[1\] leaves nothing"),
        (rules.offsets(np.array([0, 3, 2]), "offsets", 4), "embedding_bag", r"offsets\[2\] makes the offsets fall"),
        (rules.coordinates(np.array([[0, 1], [1, 7]]), "i", (2, 3), negative=True), "gather_nd", r"i\[1, 1\]"),
    ],
)
def test_the_hint_fits_the_value(bound, op, said):
    with pytest.raises(safeops.BadInputError, match=f"(?s){said}"):
        raise error_for(bound, op)


def test_errors_pickle_whole_and_can_be_built_from_a_message():
    error = error_for(rules.index(np.array([9]), "index", 4, negative=True))
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again)) == (safeops.BadIndexError, str(error), vars(error))
    assert again.valid == (-4, 4)
    assert safeops.BadIndexError("from a worker").position is None


def test_a_bad_value_does_not_pass_for_the_end_of_a_sequence():
    class Data:
        def __getitem__(self, position):
            raise safeops.BadValueError("NaN")

    with pytest.raises(safeops.BadValueError):
        list(Data())


def test_an_installed_librarys_line_is_named_beside_the_users():
    scope = {"locate": location.locate}
    exec(compile("\ndef call():\n    return locate()", "/env/lib/site-packages/models/gpt.py", "exec"), scope)
    found = scope["call"]()
    assert (found.user.file, str(found.library)) == (__file__, "models/gpt.py:3")
