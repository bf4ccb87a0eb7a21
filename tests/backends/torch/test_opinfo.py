import json

import pytest

from tests.process import ROOT, output_of, run_python


@pytest.mark.thorough
@pytest.mark.parametrize("dtypes", [("float32", "int64"), pytest.param((), marks=pytest.mark.slow, id="every dtype")])
def test_torchs_own_samples_are_unchanged_and_its_error_inputs_still_raise(request, dtypes):
    device = request.config.getoption("device")
    process = run_python("-m", "tests.backends.torch.opinfo", device, *dtypes, cwd=ROOT, timeout=3000)
    report = json.loads(output_of(process))
    assert report["failures"] == []
    assert report["samples"] > 700
    assert report["calls that torch refuses"] < report["calls"] / 10
    assert report["error inputs"] > 40
