import mindspore as ms
import numpy as np
from mindspore import nn, ops

NAME = "mindspore"


def tensor(array):
    return ms.Tensor(array)


def numpy(value):
    return value.asnumpy()


def index(table, rows):
    return table[rows]


def index_put(table, rows, values):
    table[rows] = values
    return table


def gather(table, columns):
    """Element by element along dimension 1."""
    return ops.gather_elements(table, 1, columns)


def scatter(table, columns, values):
    """Element by element along dimension 1."""
    return ops.scatter(table, 1, columns, values)


def embedding(table, ids):
    layer = nn.Embedding(*table.shape)
    vars(layer)["embedding_table"] = table  # the tensor itself, not a copy in a Parameter, so that it gets a gradient
    return layer(ids)


def cross_entropy(logits, labels):
    return ops.cross_entropy(logits, labels.astype(ms.int32))


def binary_cross_entropy(probabilities, targets):
    return ops.binary_cross_entropy(probabilities, targets)


def gradient(function, value):
    """The gradient of `function(value).sum()`."""

    def total(value):
        return function(value).sum()

    return ms.grad(total)(value)


class Body(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def construct(self, ids):
        return self.table(ids)


class Model(nn.Cell):
    """Ids to the logits of 3 classes, through a table of 10 rows at the path `body.table`."""

    def __init__(self):
        super().__init__()
        self.body = Body()
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Dense(4, 3)

    def construct(self, ids):
        return self.head(self.norm(self.body(ids).reshape(-1, 4, 1, 1)).reshape(-1, 4))


class Trainer:
    def __init__(self):
        self.model = Model().set_train()
        random = np.random.default_rng(0)
        for weight in self.model.trainable_params():
            weight.set_data(ms.Tensor(random.normal(size=weight.shape), ms.float32))
        self.optimizer = nn.SGD(self.model.trainable_params(), learning_rate=0.1, momentum=0.9)
        self.gradients = ms.grad(self.loss, None, self.optimizer.parameters)

    def loss(self, ids, labels):
        return cross_entropy(self.model(ids), labels)

    def step(self, ids, labels):
        self.optimizer(self.gradients(ids, labels))

    def weights(self):
        """The trainable parameters."""
        return [numpy(value).copy() for value in self.model.trainable_params()]

    def buffers(self):
        return [numpy(value).copy() for value in self.model.untrainable_params()]
