"""Follow the first step for each H200 log, on the simulated device, and arrive at the exact error."""

import json
import re
import sys
from collections import defaultdict

import pytest

import safeops
from safeops._doctor.logs.advice import diagnose
from tests.doctor import crashing_job
from tests.doctor.answers import CRASHES, first_step, row
from tests.process import output_of, run_python, run_script

pytestmark = pytest.mark.simulated

# What the error must say.
ERRORS = {
    "assert_async": r"BadValueError: _assert_async: the condition is 0",
    "bce": r"BadValueError: binary_cross_entropy: .* 1\.5 at input\[1\]",
    "bernoulli": r"BadValueError: bernoulli: .*1\.5",
    "compiled_embedding": r"BadIndexError: embedding: id 50 at input\[1\]",
    "compiled_index_put": r"BadIndexError: index_put: index 7 ",
    "cross_entropy": r"BadIndexError: cross_entropy: label 3 at target\[1\]",
    "embedding": r"BadIndexError: embedding: id 9 at input\[1\]",
    "generate_after_overflow": r"BadValueError: multinomial: .*NaN",
    "index": r"BadIndexError: index: index 7 ",
    "index_add": r"BadIndexError: index_add: index 7 ",
    "index_copy": r"BadIndexError: index_copy: index 7 ",
    "index_put_accumulate": r"BadIndexError: index_put: index 7 ",
    "masked_scatter": r"Error: masked_scatter: .*3",
    "multi_margin": r"BadIndexError: multi_margin_loss: .*3",
    "multinomial": r"BadValueError: multinomial: .*NaN",
    "one_hot": r"BadIndexError: one_hot: label 3 ",
    "poisson": r"BadValueError: poisson: .*-1",
    "repeat_negative": r"Error: repeat_interleave: .*-1",
    "scatter_add": r"BadIndexError: scatter_add: index 7 ",
    "sparse_checked": r"BadIndexError: sparse_compressed_tensor: index 5 at col_indices\[1\]",
    "static_cache_overflow": r"BadIndexError: index_copy: index 4 ",
}
NAMES = sorted(log.stem.removeprefix("h200_") for log in CRASHES.glob("h200_*.log"))


def variables_of(step):
    return dict(word.split("=") for word in re.search(r"`([^`]*)safeops run COMMAND`", step)[1].split())


@pytest.fixture(scope="module")
def endings():
    """How each job ends under the command of its first step.

    Starting torch is slow, so the jobs whose commands set the same variables share a process, with their lists joined.
    """
    groups = defaultdict(dict)
    for name in NAMES:
        step = diagnose([(CRASHES / f"h200_{name}.log").read_text()], ()).steps[0]
        variables = variables_of(step)
        groups[tuple(variables)][name] = variables
    endings = {}
    for keys, jobs in groups.items():
        joined = {key: ",".join(sorted({variables[key] for variables in jobs.values()})) for key in keys}
        process = run_python("-m", "safeops", "run", sys.executable, crashing_job.__file__, *jobs, **joined)
        endings.update(json.loads(output_of(process)))
    return endings


@pytest.mark.parametrize("name", NAMES)
def test_the_first_step_leads_to_the_error_at_its_own_line(endings, name):
    ending = endings[name]
    assert re.search(ERRORS[name], ending["message"]), ending
    assert ending["at_its_line"] and ending["alive"], ending


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("compiled")])
def test_without_that_step_the_job_does_not_get_that_error(simulate, name):
    assert not re.search(ERRORS[name], crashing_job.ending(name)["message"])


@pytest.mark.slow
def test_a_real_assert_of_inductors_leads_to_the_exact_error(tmp_path, explain):
    source = """\
        import torch
        lookup = torch.compile(lambda table, ids: torch.nn.functional.embedding(ids, table) * 2, fullgraph=True)
        lookup(torch.ones(5, 2), torch.tensor([1, 7]))
    """
    _, output = explain(run_script(tmp_path, source).stderr)
    assert "[0, 5)" in row(output, "Numbers")
    process = run_python("-m", "safeops", "run", "train.py", cwd=tmp_path, **variables_of(first_step(output)))
    assert "BadIndexError: embedding: id 7 at input[1]" in process.stderr


def test_a_deferred_error_of_safeops_is_traced_to_the_line_that_it_names(simulate, explain):
    safeops.enable(mode="defer")
    call = crashing_job.CALLS["embedding"]
    call()
    with pytest.raises(safeops.BadIndexError) as caught:
        safeops.check()
    _, output = explain(f'  File "loop.py", line 9, in train\n    optimizer.step()\n{caught.exconly()}\n')
    assert row(output, "Op") == "`embedding`" and "id 9 at input[1]" in row(output, "Quote")
    assert row(output, "Line").endswith(f"crashing_job.py:{call.__code__.co_firstlineno}")
    assert "Repair the data" in first_step(output)
