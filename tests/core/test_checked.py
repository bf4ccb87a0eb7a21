"""Declarations, by the decorator and by patch files, on functions of NumPy arrays."""

import asyncio
import copy
import inspect
import math
import pickle
import sys

import numpy as np
import pytest

import safeops
from safeops import checks
from safeops._core.policy import patches
from tests.process import ROOT, output_of, run_script

TABLE, BAD = np.zeros((3, 2)), np.array([3])
rule = safeops.checked(ids=checks.index("table"))


def plain(table, ids=None, *rest, scale=1):
    """Its docstring."""
    return ids


class Layer:
    def __call__(self, *given):
        return self.forward(*given)

    def forward(self, table, ids):
        return ids

    @rule
    @staticmethod
    def static(table, ids):
        return ids

    @rule
    def method(self, table, ids):
        return ids


@pytest.mark.parametrize(
    ("declare", "said"),
    [
        (lambda: safeops.checked(idx=checks.index("table"))(plain), "'idx' is not a parameter.*Did you mean 'ids'"),
        (lambda: safeops.checked(ids=checks.offsets("tabel"))(plain), "Did you mean 'table'.* table, ids, scale"),
        (lambda: safeops.checked(ids=checks.index("table", "axis"))(plain), "'axis' is not a parameter"),
        (lambda: safeops.checked(ids=checks.index("ids"))(plain), "cannot point into itself"),
        (lambda: safeops.checked(ids=checks.index), "ids must be what checks.index.* got a function"),
        (lambda: safeops.checked(ids=[]), "got a list"),
        (lambda: safeops.checked(), "at least one parameter"),
        (lambda: rule(3), "not 3"),
        (lambda: checks.index(TABLE), "into must be a parameter's name or a whole number, got a ndarray"),
        (lambda: checks.index(0), "1 or more"),
        (lambda: checks.index("table", ignore=[0.5]), "ignore must be .* got 0.5"),
        (lambda: checks.index("table", negative="no"), "true or false"),
        (lambda: checks.within(1, 0), "must not be above"),
        (lambda: checks.within(0, math.nan), "high must be a number"),
        (lambda: checks.within(None, 1), "An infinity leaves that end open"),
    ],
)
@pytest.mark.parametrize("mode", ["raise", "off"])
def test_a_wrong_declaration_is_refused_at_the_decorator(monkeypatch, mode, declare, said):
    monkeypatch.setenv("SAFEOPS_MODE", mode)
    with pytest.raises(safeops.ConfigError, match=said):
        declare()


def test_with_the_mode_off_the_decorator_returns_its_target(monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "off")
    layer = Layer()
    assert rule(plain) is plain and rule(layer) is layer and vars(layer) == {}


def test_each_kind_of_callable_keeps_its_looks_and_pickles():
    function, layer = rule(plain), rule(Layer())
    assert (inspect.signature(function), function.__doc__) == (inspect.signature(plain), plain.__doc__)
    copies = [pickle.loads(pickle.dumps(each)) for each in (function, Layer.static, Layer().method)]
    calls = [function, layer.forward, *copies, pickle.loads(pickle.dumps(layer)).forward, copy.deepcopy(layer).forward]
    assert all(call(TABLE, BAD) is BAD for call in calls)
    safeops.enable()
    for call in calls:
        with pytest.raises(safeops.BadIndexError):
            call(TABLE, BAD)


def test_the_stored_pickle_of_a_checked_function_opens():
    function = pickle.loads((ROOT / "tests" / "samples" / "checked-function.pickle").read_bytes())
    assert function("abc", 9) == "abc      "
    safeops.enable()
    with pytest.raises(safeops.BadValueError, match=r"9 at width is outside \[0, 5\]"):
        function("abc", 9)


def test_a_coroutine_function_stays_one():
    @rule
    async def later(table, ids):
        return ids

    safeops.enable()
    assert inspect.iscoroutinefunction(later)
    with pytest.raises(safeops.BadIndexError):
        asyncio.run(later(TABLE, BAD))


def test_it_stacks_with_the_other_decorators_in_any_order():
    for function in (safeops.guard(rule(plain)), safeops.safe_loss(rule(plain))):
        with pytest.raises(safeops.BadIndexError):
            function(TABLE, BAD)
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        rule(safeops.guard(plain))(TABLE, BAD)


def test_numbers_and_lists_are_checked_and_none_is_not():
    function = rule(plain)
    safeops.enable(mode="defer")
    for table, ids in ((TABLE, 2), (TABLE, [0, 2]), (3, np.int64(2)), (TABLE, []), (None, BAD), (TABLE, None)):
        assert function(table, ids) is ids
    for table, ids in ((TABLE, 3), (TABLE, (0, -1)), (np.int64(3), range(4)), (TABLE, 2**70)):
        with pytest.raises(safeops.BadIndexError):
            function(table, ids)
    with pytest.raises(TypeError, match="missing 1 required"):
        function(ids=BAD)


def test_the_variable_may_name_what_is_declared_later_and_says_if_nothing_was(tmp_path):
    source = """
        import safeops.auto
        from safeops import checks

        @safeops.checked(ids=checks.index(2))
        def MyEmbedding(ids):
            print("ran")

        MyEmbedding([5])
    """
    process = run_script(tmp_path, source, SAFEOPS_DISABLE="MyEmbedding,my_embeding")
    assert output_of(process) == "ran\n"
    assert process.stderr.endswith("names 'my_embeding', which matched nothing. Did you mean 'myembedding'?\n")


def test_a_slip_in_a_built_in_name_is_still_refused(monkeypatch):
    monkeypatch.setenv("SAFEOPS_DISABLE", "embeding")
    with pytest.raises(safeops.ConfigError, match=r"Did you mean 'embedding'.*write MODULE\.embeding"):
        safeops.enable()


def test_the_stored_sample_of_format_2_opens_whole():
    patch = patches.read(ROOT / "tests" / "samples" / "patch-2.toml")
    assert (patch.ops, patch.requires, patch.unmet) == (("sample_lookup", "sample::attend"), ("numpy>=1",), None)
    lookup, forward, attend = patch.targets
    assert [target[:2] for target in patch.targets] == [
        ("sample.kernels", "lookup"),
        ("sample.kernels", "Table.forward"),
        ("sample", "sample::attend.out"),
    ]
    assert lookup.declaration == forward.declaration
    assert (lookup.declaration.writes, lookup.declaration.backward_reads) == (False, True)
    assert lookup.declaration.checks == (
        checks.index("table", 1, True, (-9, "padding"))._replace(argument="ids"),
        checks.within(0, math.inf)._replace(argument="share", at_once=True),
    )
    assert (attend.declaration.parameters[1], attend.declaration.backward_reads) == ("starts", False)
    assert attend.declaration.checks == (
        checks.offsets("q", "axis")._replace(argument="starts", first_dim=1, any_start=True, ndim=1),
        checks.index(7)._replace(kind="label", argument="labels", lengths="lengths", unless=("pages",)),
        checks.index(1)._replace(kind="id", argument="labels", into=None),
        checks.offsets("q")._replace(kind="lengths", argument="lengths"),
    )


GOOD = {"module": '"kit.kernels"', "function": '"lookup"', "checks.ids": '{ check = "index", into = "table" }'}


def write_patch(folder, framework="torch", top="", **changes):
    keys = {**GOOD, **{key.replace("__", "."): value for key, value in changes.items()}}
    lines = "".join(f"{key} = {value}\n" for key, value in keys.items() if value is not None)
    (folder / "kit.toml").write_text(f'summary = "x"\nframework = "{framework}"\n{top}\n[[declare]]\n{lines}')
    return folder / "kit.toml"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"module": None}, "module is missing"),
        ({"function": None}, "needs a function"),
        ({"modul": '"a"'}, "unknown key 'modul'. Did you mean 'module'"),
        ({"function": '"lookup(ids)"'}, "function must be a name"),
        ({"function": '"lookup.__globals__"'}, "special attribute"),
        ({"op": '"a::b"', "framework": "paddle"}, "op is for torch"),
        ({"name": '"gather"'}, "no built-in op has"),
        ({"checks__ids": None}, "checks is missing"),
        ({"checks__ids": "\"index('table')\""}, "checks.ids: expected a table"),
        ({"checks__ids": '{ check = "offset", into = "q" }'}, "Did you mean 'offsets'"),
        ({"checks__ids": '{ check = "offsets" }'}, "into is missing"),
        ({"checks__ids": '{ check = "within", low = 0, high = "1" }'}, "high must be a number"),
        ({"checks__ids": '{ check = "index", into = "t", at_once = "yes" }'}, "at_once must be true or false"),
        ({"checks__ids": '{ check = "index", low = 0 }'}, "unknown key 'low'"),
        ({"top": 'remedy = "cpu"'}, "'remedy' is for a remedy"),
        ({"top": "format = 1"}, "got 1, which has no declarations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_declaration_names_its_file_and_its_key(tmp_path, changes, said):
    with pytest.raises(safeops.ConfigError, match=f"kit.toml.*{said}"):
        safeops.enable(patches=write_patch(tmp_path, **changes))


@pytest.fixture
def kit(tmp_path, monkeypatch, driver):
    """Writes a library. Returns a function that writes its patch file, and gives that file and the library's name."""
    name = f"kit_{tmp_path.name.lower()}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("from .kernels import lookup\n")
    (tmp_path / name / "kernels.py").write_text("def lookup(table, ids):\n    return ids\n")
    monkeypatch.syspath_prepend(tmp_path)
    return lambda **changes: (write_patch(tmp_path, driver.NAME, module=f'"{name}.kernels"', **changes), name)


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_patch_checks_a_library_whenever_that_is_imported(kit, imported):
    path, name = kit()
    if imported == "before":
        __import__(name)
    safeops.enable(patches=path)
    assert (name in sys.modules) == (imported == "before")
    library = __import__(name)
    assert library.lookup is library.kernels.lookup is pickle.loads(pickle.dumps(library.lookup))
    with pytest.raises(safeops.BadIndexError, match=rf"^{name}\.kernels\.lookup: index 3"):
        library.lookup(TABLE, BAD)
    for options in ({}, {"patches": path, "disable": "kit"}, {"patches": path, "disable": f"{name}.kernels.lookup"}):
        safeops.enable(**options)
        assert library.lookup(TABLE, BAD) is BAD
    safeops.enable(patches=kit(checks__ids='{ check = "index", into = 4 }')[0])
    assert library.lookup(TABLE, BAD) is BAD


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"top": 'requires = ["numpy<1"]'}, None),
        ({"function": '"lokup"'}, "it has no 'lokup'. Did you mean 'lookup'?"),
        ({"checks__ids": '{ check = "index", into = "tables" }'}, "'tables' is not a parameter of lookup"),
    ],
)
def test_a_patch_that_does_not_fit_leaves_the_library_alone(kit, caplog, changes, said):
    path, name = kit(**changes)
    safeops.enable(patches=path)
    assert __import__(name).lookup(TABLE, BAD) is BAD
    assert [said in record.getMessage() for record in caplog.records] == [True] * bool(said)
