"""Each way to write a fragile op in a graph. All go into one graph, since a compilation is what a test costs.

Each takes a 3 by 3 table and three indices. Its docstring is the op in the error, and `# here` marks its line.
"""

import inspect

import mindspore as ms
from mindspore import nn, ops
from mindspore.ops import gather as imported_gather

from tests.backends.mindspore.calls import mint, table

GATHER = ops.Gather()


def pairs(i):
    return ops.stack((i * 0, i), 1)


def applied(op, x, i):
    return op(x, i, 0)  # here


class Spellings(nn.Cell):
    def __init__(self, names=None):
        super().__init__()
        self.gather, self.nd = ops.Gather(), ops.GatherNd()
        self.words = nn.Embedding(3, 3, embedding_table=table())
        self.sequence = nn.SequentialCell([nn.Embedding(3, 3, embedding_table=table())])
        self.listed = nn.CellList([nn.Embedding(3, 3, embedding_table=table())])
        self.entropy, self.nll = nn.CrossEntropyLoss(), nn.NLLLoss()
        self.sparse = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        self.weight = ms.Parameter(table(), name="weight")
        self.calls = tuple(getattr(self, name) for name in names or NAMES)

    def construct(self, x, indices):
        results = ()
        for k in range(len(self.calls)):
            results += (self.calls[k](x, indices[k]),)
        return results

    def lone_index(self, x, i):
        "index"
        return x[i]  # here

    def two_indices(self, x, i):
        "index"
        return x[i * 0, i]  # here

    def three_indices(self, x, i):
        "index"
        return x[None][i * 0, i, i * 0]  # here

    def indices_of_two_shapes(self, x, i):
        "index"
        return x[(i * 0).reshape(3, 1), i]  # here

    def after_a_slice(self, x, i):
        "index"
        return x[1:, i]  # here

    def after_an_ellipsis(self, x, i):
        "index"
        return x[None, ..., i]  # here

    def scalar_index(self, x, i):
        "index"
        return x[i[1]]  # here

    def of_a_result(self, x, i):
        "index"
        return ops.exp(x)[i]  # here

    def of_a_subscript(self, x, i):
        "index"
        return x[i * 0][i]  # here

    def int64_index(self, x, i):
        "index"
        return x[i.astype(ms.int64)]  # here

    def of_a_parameter(self, x, i):
        "index"
        return self.weight[i] * x  # here

    def in_a_comprehension(self, x, i):
        "index"
        return ops.addn([(x * k)[i] for k in (1, 2)])  # here

    def write_of_elements(self, x, i):
        "index_put"
        x = x * 1
        x[i * 0, i] = x[:, 0] * 2  # here
        return x

    def write_of_rows(self, x, i):
        "index_put"
        x = x * 1
        x[i] = 1.0  # here
        return x

    def write_in_place(self, x, i):
        "index_put"
        x = x * 1
        x[i] += 1.0  # here
        return x

    def function(self, x, i):
        "gather"
        return ops.gather(x, i, 1)  # here

    def keywords(self, x, i):
        "gather"
        return ops.gather(ops.exp(x), axis=1, input_indices=i)  # here

    def starred(self, x, i):
        "gather"
        given = (x, i, 0)
        return ops.gather(*given)  # here

    def imported(self, x, i):
        "gather"
        return imported_gather(x, i, 0)  # here

    def attribute(self, x, i):
        "gather"
        return self.gather(x, i, 0)  # here

    def global_primitive(self, x, i):
        "gather"
        return GATHER(x, i, 0)  # here

    def inline_primitive(self, x, i):
        "gather"
        return ops.Gather()(x, i, 0)  # here

    def local_primitive(self, x, i):
        "gather"
        op = ops.Gather()
        return op(x, i, 0)  # here

    def primitive_as_argument(self, x, i):
        "gather"
        return applied(GATHER, x, i)

    def method(self, x, i):
        "gather"
        return x.gather(i, 0)  # here

    def elements(self, x, i):
        "gather"
        return ops.gather_elements(x, 1, i.reshape(3, 1))  # here

    def elements_method(self, x, i):
        "gather"
        return x.gather_elements(1, i.reshape(3, 1))  # here

    def select(self, x, i):
        "gather"
        return ops.index_select(x, 1, i)  # here

    def coordinates(self, x, i):
        "gather_nd"
        return ops.gather_nd(x, pairs(i))  # here

    def coordinates_primitive(self, x, i):
        "gather_nd"
        return self.nd(x, pairs(i))  # here

    def scatter_elements(self, x, i):
        "scatter"
        return ops.tensor_scatter_elements(x, i.reshape(3, 1), x[:, :1], 1)  # here

    def scatter_method(self, x, i):
        "scatter"
        return x.scatter(1, i.reshape(3, 1), x[:, :1])  # here

    def scatter_into_shape(self, x, i):
        "scatter"
        return ops.scatter_nd(pairs(i), x[:, 0], (3, 3))  # here

    def scatter_add(self, x, i):
        "scatter_add"
        return ops.tensor_scatter_add(x, pairs(i), x[:, 0])  # here

    def scatter_add_method(self, x, i):
        "scatter_add"
        return x.scatter_add(pairs(i), x[:, 0])  # here

    def embedding(self, x, i):
        "embedding"
        return self.words(i) * x  # here

    def embedding_in_a_sequence(self, x, i):
        "embedding"
        return self.sequence(i) * x  # here

    def embedding_in_a_list(self, x, i):
        "embedding"
        for layer in self.listed:
            x = layer(i) * x  # here
        return x

    def cross_entropy(self, x, i):
        "cross_entropy"
        return ops.cross_entropy(x, i)  # here

    def cross_entropy_layer(self, x, i):
        "cross_entropy"
        return self.entropy(x, i)  # here

    def nll_layer(self, x, i):
        "nll_loss"
        return self.nll(x, i)  # here

    def sparse_softmax(self, x, i):
        "cross_entropy"
        return self.sparse(x, i)  # here

    if mint is not None:

        def mint_gather(self, x, i):
            "gather"
            return mint.gather(x, 1, i.reshape(3, 1))  # here

        def gather_by_dim(self, x, i):
            "gather"
            return x.gather(dim=1, index=i.reshape(3, 1))  # here


NAMES = [name for name, value in vars(Spellings).items() if inspect.isfunction(value) and value.__doc__]


def line_of(name):
    lines, first = inspect.getsourcelines(applied if name == "primitive_as_argument" else getattr(Spellings, name))
    return first + next(number for number, line in enumerate(lines) if line.endswith("# here\n"))
