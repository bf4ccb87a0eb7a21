"""Run other libraries' own tests with and without safeops, and compare the outcomes: `make test-upstream`.

Each library is cloned into .venvs/upstream/ when it is first needed. A test that fails both times counts as the same.
"""

import argparse
import collections
import os
import subprocess
import sys
from typing import NamedTuple
from xml.etree import ElementTree

from tests.process import ROOT, environment

FOLDER = ROOT / ".venvs" / "upstream"


class Suite(NamedTuple):
    repository: str
    tag: str
    folder: str  # the tests run in this
    paths: str


SUITES = {
    "lightning": Suite(
        "https://github.com/Lightning-AI/pytorch-lightning",
        "2.6.5",
        "tests/tests_pytorch",
        "core/test_lightning_optimizer.py loops/test_fetchers.py trainer/connectors/test_data_connector.py "
        "trainer/connectors/test_signal_connector.py trainer/optimization trainer/test_dataloaders.py "
        "utilities/test_combined_loader.py utilities/test_data.py",
    ),
    "accelerate": Suite(
        "https://github.com/huggingface/accelerate",
        "v1.14.0",
        "tests",
        "test_data_loader.py test_hooks.py test_optimizer.py test_scheduler.py test_state_checkpointing.py",
    ),
}


def outcomes(name, suite, guarded):
    """By test: passed, failure, error or skipped."""
    checkout = FOLDER / name
    if not checkout.exists():
        subprocess.run(
            ["git", "clone", "-q", "--depth=1", f"--branch={suite.tag}", suite.repository, checkout], check=True
        )
    report = FOLDER / f"{name}-{'guarded' if guarded else 'stock'}.xml"
    report.unlink(missing_ok=True)
    options = ["-q", "-c", checkout / "pyproject.toml", "--color=no", "--timeout=120", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", *options, *suite.paths.split()]
    command = [sys.executable, "-m", "safeops", "run", *command] if guarded else command
    path = os.pathsep.join([str(checkout / "src"), str(ROOT)])  # the library as it was at its tests' tag
    variables = environment(PYTHONPATH=path, HF_HUB_OFFLINE="1")
    with report.with_suffix(".log").open("w") as log:
        subprocess.run(command, cwd=checkout / suite.folder, env=variables, stdout=log, stderr=log)
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        verdicts = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        found[f"{case.get('classname')}::{case.get('name')}"] = verdicts[0] if verdicts else "passed"
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    is_sound = True
    for name in parser.parse_args().only:
        stock, guarded = (outcomes(name, SUITES[name], guarded) for guarded in (False, True))
        changed = sorted(test for test in {*stock, *guarded} if stock.get(test) != guarded.get(test))
        print(f"{name}: {dict(collections.Counter(stock.values()))} without safeops; {len(changed)} differ with it")
        for test in changed:
            print(f"  {test}: {stock.get(test)}, and with safeops {guarded.get(test)}")
        is_sound &= "passed" in stock.values() and not changed
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
