"""`skip` on two and four gloo ranks under torchrun. The scenarios are in `ranks`."""

import functools
import json
import socket
import subprocess
import sys

import pytest

from tests import warm
from tests.backends.torch.skip import ranks
from tests.process import environment

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(size, folder, loops=8):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
    rank = [warm.python(environment(), dynamo=True), "-m", ranks.__name__, str(folder)]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *rank]
    variables = environment(GENERATED_LOOPS=str(loops), GLOO_SOCKET_IFNAME=LOOPBACK)
    with subprocess.Popen(command, env=variables, cwd=folder, stderr=subprocess.PIPE, text=True) as job:
        try:
            return job.communicate(timeout=500)[1], job.returncode
        finally:
            job.terminate()  # killing torchrun would leave its workers running


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def run(size):
        folder = tmp_path_factory.mktemp("ranks")
        errors, status = torchrun(size, folder)
        return [json.loads(path.read_text()) for path in folder.glob("?.json")], errors, status

    return run


@pytest.mark.parametrize(("size", "name"), [(size, name) for size, names in ranks.SCENARIOS.items() for name in names])
def test_on_every_rank(job, size, name):
    outcomes, errors, _ = job(size)
    results = [rank.get(name, "not reached") for rank in outcomes]
    assert results == ["passed"] * size, "\n".join(results or [errors])


@pytest.mark.parametrize("size", ranks.SCENARIOS)
def test_the_job_ends_cleanly(job, size):
    _, errors, status = job(size)
    assert status == 0, errors


@pytest.mark.slow
def test_many_more_generated_loops(tmp_path):
    errors, status = torchrun(2, tmp_path, loops=300)
    assert status == 0, errors
