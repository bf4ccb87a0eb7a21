"""The real Lightning and Hugging Face's Trainer in one process, with accumulation and clipping."""

import pytest

from tests.backends.torch.skip.trainers import with_hugging_face, with_lightning
from tests.backends.torch.skip.training import assert_drops_exactly


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [with_lightning, with_hugging_face])
def test_a_trainer_drops_its_bad_steps(train):
    assert_drops_exactly(train, {0: "id", 2: "nan", 3: "label"})
