"""The compile cache: what its key leaves out, and what it keeps apart."""

import runpy

import pytest
import torch
from torch._dynamo.utils import counters

import safeops
from safeops._core.runtime import anchors
from safeops._core.runtime.location import Line
from tests.process import output_of, run_script

MODEL = """\
def look(table, ids):
    doubled = table * 2
    return doubled.index_select(0, ids)
def twin(table, ids):
    doubled = table * 2
    return doubled.index_select(0, ids)
"""
EDITED = f"# A comment.\nimport os\n{MODEL}".replace("* 2\n", "* 2  # another\n\n    # And a third.\n", 1)


def test_a_comment_compiles_nothing_again_and_the_error_gives_the_new_line(tmp_path, device):
    def run(function):
        counters.clear()
        compiled = torch.compile(function)
        compiled(torch.ones(3, device=device), torch.tensor([0, 1], device=device))
        return compiled, counters["aot_autograd"]["autograd_cache_hit"]

    def line_of(compiled):
        with pytest.raises(safeops.BadIndexError) as caught:
            compiled(torch.ones(3, device=device), torch.tensor([0, -1], device=device)).cpu()
        return caught.value.where.rpartition("model.py:")[2]

    safeops.enable(mode="async")
    file, found = tmp_path / "model.py", []
    for source in (MODEL, EDITED):
        file.write_text(source)
        functions = runpy.run_path(str(file))
        compiled, hits = zip(*(run(functions[name]) for name in ("look", "twin")))
        found.append((hits, list(map(line_of, compiled))))
    assert found == [((0, 0), ["3", "6"]), ((1, 1), ["7", "10"])]


@pytest.mark.thorough
@pytest.mark.portable
def test_across_processes_it_keeps_guarded_and_stock_graphs_apart(tmp_path):
    source = """
        import sys, torch, safeops, model
        from torch._dynamo.utils import counters

        torch.compiler.config.cache_key_tag = __file__  # so that earlier runs of this test are no hit
        for mode in sys.argv[1:]:
            if mode == "on":
                safeops.enable()
            torch._dynamo.reset()
            counters.clear()
            try:
                outcome = torch.compile(model.look)(torch.arange(3.0), torch.tensor([0, -1])).tolist()
            except safeops.BadIndexError as error:
                outcome = error.where
            print(outcome, counters["aot_autograd"]["autograd_cache_hit"])
    """
    lines = []
    for model, modes in ((MODEL, ["on"]), (EDITED, ["off", "on"])):
        (tmp_path / "model.py").write_text(model)
        lines += output_of(run_script(tmp_path, source, *modes)).splitlines()
    assert lines == ["model.py:3 0", "[0.0, 4.0] 0", "model.py:7 1"]


@pytest.mark.parametrize(
    ("source", "line"),
    [(MODEL, 3), (EDITED, 7), (MODEL.replace("table * 2", "table.abs()"), None), ("def look(:", None), (None, None)],
)
def test_saved_code_names_its_line_only_while_the_function_is_still_there(tmp_path, source, line):
    file = tmp_path / "model.py"
    file.write_text(MODEL)
    anchor = anchors.anchored(Line(str(file), 3))
    del anchors._lines[anchor]  # as in another process
    file.unlink() if source is None else file.write_text(source)
    anchors.read_again()
    assert anchors.line_of(anchor) == (line and Line(str(file), line))


def test_each_line_has_an_anchor_of_its_own_and_one_with_no_source_keeps_its_number(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("class A:\n def f(x): x[0]\nclass A:\n def f(x): x[0]\ng = lambda x: x[0]\ng = lambda x: x[0]\n")
    lines = [Line(str(file), number) for number in range(1, 7)]
    found = list(map(anchors.anchored, lines))
    assert all(isinstance(anchor, anchors.Anchor) for anchor in found)
    assert list(map(anchors.line_of, found)) == lines
    assert anchors.anchored(Line("<string>", 4)) == Line("<string>", 4)
