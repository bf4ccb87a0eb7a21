"""The shape of the package: which way imports point, and where private names may be."""

import ast
import graphlib
from collections import Counter

import pytest

from safeops._core import catalog
from tests.process import ROOT

FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "safeops").rglob("*.py")
}
SHARED = [f"safeops.{folder}" for folder in ("_core", "_causes", "_training", "_nms")]


def nodes(prefix, *kinds):
    """Each node of these kinds in the modules under `prefix`, with its module's name."""
    for module, file in FILES.items():
        if f"{module}.".startswith(f"{prefix}."):
            tree = ast.parse(file.read_text(encoding="utf-8"))
            yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imports(prefix):
    """Those inside functions and behind `TYPE_CHECKING` too."""
    for module, node in nodes(prefix, ast.Import, ast.ImportFrom):
        owner = f"{node.module or module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((module, owner + alias.name) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("_core", ["safeops._core"]),
        ("_ops", ["safeops._core", "safeops._ops"]),
        ("_causes", ["safeops._core", "safeops._causes"]),
        ("_training", ["safeops._core", "safeops._training"]),
        ("_nms", ["safeops._core", "safeops._nms"]),
        *((f"_backends.{name}", [*SHARED, f"safeops._backends.{name}", name]) for name in catalog.FRAMEWORKS),
    ],
)
def test_imports_point_only_toward_the_core(folder, allowed):
    names = {name for _, name in imports(f"safeops.{folder}")}
    ours = {name for name in names if name.partition(".")[0] in ("safeops", *catalog.FRAMEWORKS)}
    assert ours
    assert {name for name in ours if not name.startswith(tuple(allowed))} == set()


def test_there_is_no_import_circle():
    graph = {module: set() for module in FILES}
    for module, name in imports("safeops"):
        target = name if name in FILES else name.rpartition(".")[0]
        if target in FILES and target != module:
            graph[module].add(target)
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_torchs_adapter_imports_nothing_from_the_folders_beside_it():
    beside = tuple(
        f"safeops._backends.torch.{path.name}." for path in FILES["safeops._backends.torch"].parent.glob("*/")
    )
    for module in ("adapter", "internals", "reading", "replacements"):
        assert [name for _, name in imports(f"safeops._backends.torch.{module}") if name.startswith(beside)] == []


@pytest.mark.parametrize("folder", ["intercept", "native", "bindings", "remedies"])
def test_torchs_call_path_imports_none_of_its_subscribers(folder):
    subscribers = {"_causes", "_training", "training", "tracing"}
    names = [name for _, name in imports(f"safeops._backends.torch.{folder}")]
    assert names
    assert [name for name in names if subscribers.intersection(name.split("."))] == []


def test_torchs_private_names_are_in_one_module():
    found = list(nodes("safeops._backends.torch", ast.Attribute))
    ours = {node.attr for _, node in found if isinstance(node.ctx, ast.Store)}
    private = {
        module
        for module, node in found
        if node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in {*ours, "_replace"} and ast.unparse(node.value) not in ("self", "sys")
    }
    assert private == {"safeops._backends.torch.internals"}


def test_a_class_name_means_one_thing():
    names = Counter(node.name for _, node in nodes("safeops", ast.ClassDef) if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []
