import torch
import torch.nn.functional as F

NAME = "torch"


def tensor(array):
    return torch.tensor(array)


def numpy(value):
    return value.detach().cpu().numpy()


def index(table, rows):
    return table[rows]


def index_put(table, rows, values):
    table[rows] = values
    return table


def gather(table, columns):
    """Element by element along dimension 1."""
    return torch.gather(table, 1, columns)


def scatter(table, columns, values):
    """Element by element along dimension 1."""
    return torch.scatter(table, 1, columns, values)


def embedding(table, ids):
    return F.embedding(ids, table)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def binary_cross_entropy(probabilities, targets):
    return F.binary_cross_entropy(probabilities, targets)


def gradient(function, value):
    """The gradient of `function(value).sum()`."""
    value = value.clone().requires_grad_()
    function(value).sum().backward()
    return value.grad


class Model(torch.nn.Module):
    """Ids to the logits of 3 classes, through a table of 10 rows at the path `body.table`."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.ModuleDict({"table": torch.nn.Embedding(10, 4)})
        self.norm = torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.norm(self.body["table"](ids)))


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def step(self, ids, labels):
        self.optimizer.zero_grad()
        cross_entropy(self.model(ids), labels).backward()
        self.optimizer.step()

    def weights(self):
        """The trainable parameters."""
        return [numpy(value).copy() for value in self.model.parameters()]

    def buffers(self):
        return [numpy(value).copy() for value in self.model.buffers()]
