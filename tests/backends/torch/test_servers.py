"""Servers on the loopback address, in `async`: each bad request is refused, and each good one answered."""

import asyncio
import contextlib
import json
import random
import re
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops
from tests.process import ROOT

ROWS, CLIENTS = 10, 6


class Service:
    """A request is queued on the device, and read after a pause in which others are queued and read."""

    def __init__(self, device):
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(ROWS * 1.0)[:, None]).to(device)
        self.device = device

    def queue(self, line):
        with torch.inference_mode():
            return self.table(torch.tensor(json.loads(line), device=self.device)).sum()

    @staticmethod
    def encode(answer):
        return f"{json.dumps(answer)}\n".encode()


@contextlib.contextmanager
def threaded(service):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                try:
                    total = service.queue(line)
                    time.sleep(0.001)
                    answer = {"total": total.item()}
                except safeops.BadIndexError as error:
                    answer = {"refused": error.value}
                self.wfile.write(service.encode(answer))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


@contextlib.contextmanager
def with_asyncio(service):
    async def handle(reader, writer):
        async for line in reader:
            try:
                total = service.queue(line)
                await asyncio.sleep(0.001)
                answer = {"total": total.item()}
            except safeops.BadIndexError as error:
                answer = {"refused": error.value}
            writer.write(service.encode(answer))
        writer.close()

    async def serve():
        async with await asyncio.start_server(handle, sock=listener):
            await asyncio.get_running_loop().run_in_executor(None, finished.wait)

    listener, finished = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield listener.getsockname()
    finally:
        finished.set()
        thread.join()


def converse(address, client):
    """Returns the answers, and those that it should have got."""
    pick, answers, expected = random.Random(client), [], []
    with socket.create_connection(address, timeout=60) as connection, connection.makefile("rb") as lines:
        for request in range(20):
            ids = [pick.randrange(ROWS) for _ in range(4)]
            if pick.random() < 0.3:
                ids[pick.randrange(4)] = 100 * (client + 1) + request
            connection.sendall(Service.encode(ids))
            answers.append(json.loads(lines.readline()))
            expected.append({"refused": max(ids)} if max(ids) >= ROWS else {"total": sum(ids)})
    return answers, expected


@pytest.mark.parametrize("server", [threaded, with_asyncio])
def test_every_request_gets_its_own_answer(device, server):
    safeops.enable(mode="async")
    with server(Service(device)) as address, ThreadPoolExecutor(CLIENTS) as pool:
        conversations = list(pool.map(converse, [address] * CLIENTS, range(CLIENTS)))
    for answers, expected in conversations:
        assert answers == expected
    assert {key for answers, _ in conversations for answer in answers for key in answer} == {"refused", "total"}


def sample(heading, device):
    """Run the code under a heading of the serving page on this device, and return its variables."""
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    code = re.search(rf"^#+ {heading}$.*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    code, count = re.subn(r"(?m)^device = .*", f"device = {str(device)!r}", code)
    assert count == 1
    exec(compile(code, "server.py", "exec"), variables := {})
    return variables


def test_the_server_in_the_docs_refuses_one_request_and_answers_the_rest(device):
    answers = sample("Serve and evaluate", device)["answers"]
    assert answers == [(200, {"score": 3.0}), (400, {"refused": 50, "at": [1]}), (200, {"score": 7.0})]


def test_the_batch_in_the_docs_drops_each_bad_row_and_answers_the_rest(device):
    answer_all = sample("Batches", device)["answer_all"]
    assert answer_all([[-1, 0], [1, 2], [4, 50], [3, 4]]) == ["refused -1", 3.0, "refused 50", 7.0]
    assert answer_all([[99, 0]]) == ["refused 99"]
