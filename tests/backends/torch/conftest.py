import pytest
import torch


@pytest.fixture(params=["host", "device"])
def place(request, device):
    """The CPU, whose checks take a path of their own, and then the device under test."""
    return device if request.param == "device" else torch.device("cpu")
