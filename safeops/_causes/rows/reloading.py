"""Run a loader's own code again after a fault, by a deadline, and leave the program's random streams as they were."""

from __future__ import annotations

import contextlib
import multiprocessing
import pickle
import random
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

import numpy as np

from safeops._causes.rows import draws, fields
from safeops._causes.rows.fields import Contents
from safeops._causes.rows.loaders import Loaders, Source
from safeops._core.runtime import nesting

Result = TypeVar("Result")


class Reloader:
    def __init__(self, loaders: Loaders, source: Source, deadline: float) -> None:
        self.loaders, self.source, self._deadline = loaders, source, deadline
        self.drew_random_numbers = False

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def load(self, form: str, keys: list[Any], is_stacked: bool) -> Contents:
        if not self.seconds_left():
            raise TimeoutError
        before = None if self.drew_random_numbers else pickle.dumps(self.random_state())
        try:
            batch = self.loaders.fetch(self.source, draws.as_drawn(self.loaders, form, keys))
        except SystemExit as error:  # it must not take the place of the fault
            raise RuntimeError(repr(error)) from None
        contents = fields.read(self.loaders, batch, None if is_stacked else len(keys))
        self.drew_random_numbers = before is None or before != pickle.dumps(self.random_state())
        return contents

    def random_state(self) -> tuple[Any, Any, Any]:
        return random.getstate(), np.random.get_state(), self.loaders.random_state()


@contextlib.contextmanager
def random_streams_kept(get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> Iterator[None]:
    """Those of Python, of NumPy, and of the framework whose two functions are given."""
    pythons, numpys, frameworks = random.getstate(), np.random.get_state(), get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        set_state(frameworks)


Job = Callable[[Reloader], Result]


def run(job: Job[Result], reloader: Reloader, turns: Sequence[Any]) -> Result:
    """Raises what the job raises, or `TimeoutError`. `turns` are the locks of those who read the dataset here."""
    if reloader.source.workers:  # its dataset may never have been opened in this process, and must stay so
        return _on_a_thread(lambda _: _in_a_child(job, reloader), reloader)
    with contextlib.ExitStack() as stack:
        for turn in turns:
            if not turn.acquire(timeout=reloader.seconds_left()):
                raise TimeoutError
            stack.callback(turn.release)
        stack.enter_context(random_streams_kept(reloader.loaders.random_state, reloader.loaders.set_random_state))
        try:
            return _on_a_thread(job, reloader)
        except TimeoutError:
            raise
        except Exception:  # a dataset may belong to its thread, as a connection to SQLite does
            return job(reloader)


def _on_a_thread(job: Job[Result], reloader: Reloader) -> Result:
    """A new thread can be left behind if it hangs, and has none of the refused call's modes, such as autocast."""
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            with nesting.unguarded():
                outcome.set_result(job(reloader))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="safeops", daemon=True)
    thread.start()
    thread.join(reloader.seconds_left())
    if not outcome.done():
        raise TimeoutError
    return outcome.result()


def _in_a_child(job: Job[Result], reloader: Reloader) -> Result:
    context: Any = multiprocessing.get_context(reloader.source.start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(job, reloader, sender), name="safeops", daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(reloader.seconds_left()):
                raise TimeoutError
            result = receiver.recv()
        finally:
            child.kill()
            child.join()
    if isinstance(result, Exception):
        raise result
    return result  # type: ignore[no-any-return]


def _serve(job: Job[Any], reloader: Reloader, sender: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the program's handlers may save a checkpoint
        signal.signal(number, signal.SIG_DFL)
    try:
        with nesting.unguarded():
            reloader.loaders.become_worker(reloader.source, 0)
            result = job(reloader)
    except Exception as error:  # the user's own error may not pickle
        result = TimeoutError() if isinstance(error, TimeoutError) else RuntimeError(repr(error))
    sender.send(result)
    threading.Event().wait(60)  # to be killed, so that none of the program's exit handlers runs here
