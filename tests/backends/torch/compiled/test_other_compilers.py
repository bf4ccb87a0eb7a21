"""Inductor, reached by other roads than torch.compile's own backend. The backends here imitate the servers'."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import CompiledArtifact, standalone_compile
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

import safeops
from tests.process import output_of, run_script

TABLE, GOOD, BAD = torch.ones(4, 2), torch.tensor([1, 2]), torch.tensor([1, 9])


def look(table, ids):
    return (F.embedding(ids, table) * 2,)


LINE = f"test_other_compilers.py:{look.__code__.co_firstlineno + 1}"


class VllmBackend:
    __module__ = "vllm.compilation.backends"

    def __call__(self, graph, inputs):
        return standalone_compile(graph, inputs, dynamic_shapes="from_tracing_context")


def sglang_backend(compiler="inductor"):
    def backend_factory(graph, inputs):
        if compiler == "eager":
            return graph
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(copy.deepcopy(graph), inputs, compile_fx_inner, {"fx_graph_cache": True})

    backend_factory.__module__ = "sglang.srt.compilation.compile"
    return backend_factory


@pytest.mark.parametrize("backend", [VllmBackend, sglang_backend])
def test_a_servers_backend_gets_the_checks_and_the_log_has_nothing_to_say(said, backend):
    safeops.enable()
    compiled = torch.compile(look, backend=backend(), fullgraph=True)
    assert compiled(TABLE, GOOD)[0].sum() == 8
    with pytest.raises(safeops.BadIndexError, match="embedding: id 9") as caught:
        compiled(TABLE, BAD)
    assert caught.value.where.endswith(LINE)
    assert not [message for message in said() if "checked" in message]
    safeops.disable()
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(TABLE, BAD)


@pytest.mark.parametrize("backend", [VllmBackend(), sglang_backend(), sglang_backend("eager")])
def test_a_decorator_inside_the_code_that_a_server_compiles_is_checked(backend):
    total = safeops.safe_loss(lambda values: values.sum())
    compiled = torch.compile(lambda values: total(values), backend=backend, fullgraph=True)
    with pytest.raises(safeops.BadValueError, match="NaN"):
        compiled(torch.tensor([1, torch.nan]))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(4, 2)

    def forward(self, hidden, positions):
        return torch.sigmoid(hidden + self.places(positions))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, hidden, positions):
        for layer in self.layers:
            hidden = layer(hidden, positions)
        return hidden


@torch.no_grad()
@pytest.mark.portable
def test_a_model_that_is_cut_into_equal_pieces_shares_their_code(tmp_path):
    def piecewise(graph, inputs):
        numbers, number = {}, 0
        for node in graph.graph.nodes:
            numbers[node], number = number + (node.target is torch.sigmoid), number + 2 * (node.target is torch.sigmoid)
        whole = split_module(graph, None, numbers.get, keep_original_order=True)
        for name, piece in list(whole.named_children())[::2]:
            values = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
            delattr(whole, name)
            setattr(whole, name, standalone_compile(piece, values, dynamic_shapes="from_graph"))
        return whole

    safeops.enable()
    model, hidden = Stack(), torch.ones(2, 2)
    compiled = torch.compile(model, backend=piecewise, fullgraph=True)
    with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):
        torch.testing.assert_close(compiled(hidden, GOOD), model(hidden, GOOD))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1  # as in stock torch, whose key sets the first apart
    with pytest.raises(safeops.BadIndexError) as caught:
        compiled(hidden, BAD)
    assert caught.value.module == "layers.*.places"


@pytest.mark.parametrize("trace", [lambda: make_fx(look)(TABLE, GOOD), lambda: torch.fx.symbolic_trace(look)])
@pytest.mark.portable
def test_a_graph_that_the_program_traced_itself_is_checked_and_names_the_call(trace):
    safeops.enable()
    compiled = torch._inductor.compile(trace(), [TABLE, GOOD])
    with pytest.raises(safeops.BadIndexError, match="id 9") as caught:
        compiled(TABLE, BAD)
    assert "test_other_compilers.py" in caught.value.where


@pytest.mark.portable
def test_a_graph_that_skips_the_first_half_of_inductor_is_announced(said):
    safeops.enable()
    graph = make_fx(look, tracing_mode="fake")(TABLE, GOOD)
    assert compile_fx_inner(graph, [TABLE, GOOD])([TABLE, GOOD])[0].sum() == 8
    assert ["compile_fx_inner" in message for message in said()] == [True]


@pytest.mark.parametrize("aot", [False, True])
@pytest.mark.portable
def test_only_saved_code_that_has_no_checks_is_announced_and_only_once(tmp_path, said, aot):
    def saved(name, function, **options):
        safeops.enable(**options)
        graph, path = make_fx(function)(TABLE, GOOD), str(tmp_path / name)
        standalone_compile(graph, [TABLE, GOOD], dynamic_shapes="from_example_inputs", aot=aot).save(path=path)
        return path

    stock = saved("stock", look, disable="compiled")
    checked, needs_none = saved("checked", look), saved("plain", lambda table, ids: (table * 2,))
    CompiledArtifact.load(path=needs_none)
    with pytest.raises(safeops.BadIndexError):
        CompiledArtifact.load(path=checked)(TABLE, BAD)
    assert not [message for message in said() if "ready-made" in message]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="index out of bounds"):
            CompiledArtifact.load(path=stock)(TABLE, BAD)
    assert len([message for message in said() if "ready-made" in message]) == 1


@pytest.mark.slow
def test_a_model_from_aotinductor_is_announced_when_it_is_loaded(said):
    package = io.BytesIO()
    torch._inductor.aoti_compile_and_package(torch.export.export(nn.Embedding(4, 2), (GOOD,)), package_path=package)
    safeops.enable()
    for _ in range(2):
        package.seek(0)
        assert torch._inductor.aoti_load_package(package)(GOOD).shape == (2, 2)
    assert ["ready-made" in message for message in said()] == [True]


@pytest.mark.thorough
@pytest.mark.portable
def test_the_options_that_vllm_hashes_for_its_own_cache_show_whether_code_is_checked(tmp_path):
    source = """
        import safeops.auto, sys, torch
        assert "torch._inductor.config" not in sys.modules
        from torch._inductor import config
        print("safeops" in str(config.save_config_portable()))
    """
    runs = (run_script(tmp_path, source, **variables) for variables in ({}, {"SAFEOPS_DISABLE": "compiled"}))
    assert [output_of(run).strip() for run in runs] == ["True", "False"]
