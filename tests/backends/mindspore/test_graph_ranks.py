"""Two ranks on MindSpore's own CPU collectives, over the loopback interface."""

import socket
import subprocess
import sys
import textwrap

import pytest

from safeops._backends.mindspore import internals
from tests.process import environment

JOB = """
    import os
    import mindspore as ms, numpy as np, safeops
    from mindspore import nn
    from mindspore.communication import get_rank, init

    ms.set_context(mode=ms.GRAPH_MODE)
    init("mccl")
    if os.environ["MS_ROLE"] == "MS_WORKER":
        ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
        layer = nn.Dense(2, 3, weight_init="ones", bias_init="zeros")
        loss = nn.WithLossCell(layer, nn.CrossEntropyLoss())
        step = nn.TrainOneStepCell(loss, nn.SGD(layer.trainable_params(), 0.1, 0.9)).set_train()
        for mode in ("raise", "skip"):
            safeops.enable(mode=mode)
            for label in (0, 3 if get_rank() else 1, 2):
                before = layer.weight.asnumpy().copy()
                try:
                    step(ms.Tensor(np.ones((1, 2), np.float32) * (1 + get_rank())), ms.Tensor([label], ms.int32))
                    outcome = "dropped" if safeops.step_was_dropped() else "stepped"
                except safeops.BadInputError as error:
                    outcome = str(error).splitlines()[0]
                print(">", outcome, "|", not np.array_equal(layer.weight.asnumpy(), before), flush=True)
        print(">", layer.weight.asnumpy().tolist(), flush=True)
"""


@pytest.mark.skipif(internals.RELEASE == (2, 0), reason="a CPU cluster of 2.0 does not start up in this way")
def test_all_ranks_raise_or_all_drop_the_step(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(JOB))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "MS_WORKER_NUM": "2",
        "MS_SCHED_HOST": "127.0.0.1",
        "MS_SCHED_PORT": str(port),
        "MS_WORKER_IP": "127.0.0.1",
    }
    roles = [{"MS_ROLE": "MS_SCHED"}, *({"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)} for rank in range(2))]
    logs, processes = [tmp_path / f"{number}.log" for number in range(3)], []
    try:
        for role, log in zip(roles, logs):
            with log.open("w") as stream:
                options = {"cwd": tmp_path, "env": environment(**cluster, **role), "stdout": stream, "stderr": stream}
                processes.append(subprocess.Popen([sys.executable, "train.py"], **options))
        statuses = [process.wait(timeout=200) for process in processes[1:]]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert statuses == [0, 0], logs[1].read_text()
    first, second = sorted(
        ([line[2:] for line in log.read_text().splitlines() if line.startswith("> ")] for log in logs[1:]), reverse=True
    )
    good, skipped = "stepped | True", ["stepped | True", "dropped | False", "stepped | True"]
    assert first[:-1] == [good, "step: the bad input was on rank 1 | False", good, *skipped]
    assert second[1].startswith("cross_entropy: label 3 at target[0] is outside [0, 3)")
    assert [second[0], second[1].rpartition("| ")[2], *second[2:]] == [good, "False", good, *skipped, first[-1]]
