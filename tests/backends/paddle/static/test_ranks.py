import json
import socket
import subprocess
import sys

from tests import process
from tests.backends.paddle.static import ways


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_both_ranks_drop_a_bad_step_in_skip_and_neither_finishes_it_in_raise():
    endpoints = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    shared = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_TRAINERS_NUM": "2"}
    shared["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backends.paddle.static.rank"],
            env=process.environment(PADDLE_TRAINER_ID=str(rank), PADDLE_CURRENT_ENDPOINT=endpoint, **shared),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks[::-1]][::-1]
    finally:
        for rank in ranks:
            rank.kill()
    for rank, output in enumerate(outputs):
        reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"compiled"')]
        names = ["compiled"] if ways.IS_OLD else ["compiled", "executed"]
        trainers = {name: [[False, True, False], True] for name in names}
        assert reports == [{**trainers, "told": rank == 0}], output
        assert "finished" not in output and ranks[rank].returncode != 0
    assert "BadIndexError: embedding: id 1099511627776" in outputs[1]
