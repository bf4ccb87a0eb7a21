"""One of two ranks, on Paddle's own CPU collectives. Only rank 1 has a bad batch."""

import hashlib
import json
import warnings

import numpy as np
import paddle
import paddle.distributed as dist

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.test_training import BAD_ID, GOOD, OTHER, Model

warnings.simplefilter("ignore")
dist.init_parallel_env()
rank = dist.get_rank()
OWN = (GOOD, OTHER)[rank]
BATCHES = [OWN, (OWN, BAD_ID)[rank], OWN]


def digest(arrays):
    return hashlib.sha1(b"".join(np.array(array).tobytes() for array in arrays)).hexdigest()


def compiled(batches):
    model = paddle.DataParallel(paddle.jit.to_static(Model(), full_graph=True))
    optimizer, dropped = paddle.optimizer.Momentum(0.1, parameters=model.parameters()), []
    for batch in batches:
        model(*map(paddle.to_tensor, batch)).backward()
        optimizer.step()
        optimizer.clear_grad()
        dropped.append(safeops.step_was_dropped())
    return dropped, digest(model.state_dict().values())


def executed(batches):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with ways.static_mode(), paddle.static.program_guard(main, startup):
        model, optimizer = Model(), paddle.optimizer.Momentum(0.1)
        loss = model(*(paddle.static.data(name, [3], "int64") for name in ("ids", "labels")))
        pairs = [pair for pair in optimizer.backward(loss) if pair[1] is not None]
        for _, gradient in pairs:
            dist.all_reduce(gradient)
        optimizer.apply_gradients(pairs)
        executor, dropped = paddle.static.Executor(), []
        executor.run(startup)
        for ids, labels in batches:
            executor.run(main, {"ids": ids, "labels": labels})
            dropped.append(safeops.step_was_dropped())
        scope = paddle.static.global_scope()
        return dropped, digest(scope.find_var(each.name).get_tensor() for each in model.parameters())


report = {}
for train in (compiled,) if ways.IS_OLD else (compiled, executed):
    _, stock = train([OWN, OWN])
    safeops.enable(mode="skip")
    dropped, after = train(BATCHES)
    safeops.disable()
    report[train.__name__] = [dropped, after == stock]
report["told"] = any("The bad input was on rank 1" in event.message for event in safeops.events())
print(json.dumps(report), flush=True)

safeops.enable()
(compiled if ways.IS_OLD else executed)(BATCHES)
print("finished", flush=True)
