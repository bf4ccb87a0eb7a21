"""What the tests of compiled code share. Each graph costs seconds to compile, so they share graphs too."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.places, self.head = nn.ModuleList([nn.Embedding(10, 4)]), nn.Embedding(8, 4), nn.Linear(4, 3)

    def forward(self, ids, labels):
        hidden = self.tables[0](ids) + self.places(torch.arange(len(ids), device=ids.device))
        return F.cross_entropy(self.head(hidden), labels)


LOOKUP, LOSS = (f"models.py:{Tagger.forward.__code__.co_firstlineno + line}" for line in (1, 2))


def batch(device="cpu", id=1, label=1, length=4):
    return tuple(torch.tensor([0, value, *[2] * (length - 2)], device=device) for value in (id, label))


def graphs_and_breaks():
    return counters["stats"]["unique_graphs"], len(counters["graph_break"])


class _Traced(Exception):
    pass


def checks_in(function, *args, **options):
    """The points of the checks that Inductor is given for a function. It stops there, to spare compiling them."""
    found = []

    def note(graph):
        found.extend(node.args[-1] for node in graph.nodes if str(node.target).startswith("safeops."))
        raise _Traced

    torch._dynamo.reset()
    try:
        with torch._inductor.config.patch(joint_custom_pre_pass=note):
            torch.compile(function, fullgraph=True, **options)(*args)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        assert isinstance(error.inner_exception, _Traced), error
    else:
        raise AssertionError("the user's own pass did not run")
    return found
