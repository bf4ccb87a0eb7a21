import paddle
import paddle.nn.functional as F

NAME = "paddle"


def tensor(array):
    return paddle.to_tensor(array)


def numpy(value):
    return value.numpy()


def index(table, rows):
    return table[rows]


def index_put(table, rows, values):
    table[rows] = values
    return table


def gather(table, columns):
    """Element by element along dimension 1."""
    return paddle.take_along_axis(table, columns, 1)


def scatter(table, columns, values):
    """Element by element along dimension 1."""
    return paddle.put_along_axis(table, columns, values, 1)


def embedding(table, ids):
    return F.embedding(ids, table)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def binary_cross_entropy(probabilities, targets):
    return F.binary_cross_entropy(probabilities, targets)


def gradient(function, value):
    """The gradient of `function(value).sum()`."""
    value = value.detach().clone()
    value.stop_gradient = False
    function(value).sum().backward()
    return value.grad


class Model(paddle.nn.Layer):
    """Ids to the logits of 3 classes, through a table of 10 rows at the path `body.table`."""

    def __init__(self):
        super().__init__()
        self.body = paddle.nn.LayerDict({"table": paddle.nn.Embedding(10, 4)})
        self.norm = paddle.nn.BatchNorm1D(4)
        self.head = paddle.nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.norm(self.body["table"](ids)))


class Trainer:
    def __init__(self):
        paddle.seed(0)
        self.model = Model()
        self.optimizer = paddle.optimizer.Momentum(0.1, 0.9, parameters=self.model.parameters())

    def step(self, ids, labels):
        self.optimizer.clear_grad()
        cross_entropy(self.model(ids), labels).backward()
        self.optimizer.step()

    def weights(self):
        """The trainable parameters."""
        return [numpy(value) for value in self.model.parameters() if not value.stop_gradient]

    def buffers(self):
        """Paddle keeps BatchNorm's statistics as parameters that take no gradient."""
        return [numpy(value) for value in self.model.parameters() if value.stop_gradient]
