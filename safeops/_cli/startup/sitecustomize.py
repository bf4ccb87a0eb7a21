"""`safeops run` puts this folder on PYTHONPATH, so that every Python below it starts guarded."""

import importlib.util
import os
import sys


def _guard() -> None:
    try:
        home = os.path.dirname(os.path.dirname(os.path.dirname(_folder)))
        if importlib.util.find_spec("safeops") is None and os.path.isfile(os.path.join(home, "pyproject.toml")):
            sys.path.append(home)  # a checkout that is not installed
        import safeops.auto  # noqa: F401
    except Exception as error:  # such as another environment's Python, which must still start
        sys.stderr.write("safeops run: " + sys.executable + " is not guarded: " + str(error) + "\n")


def _run_the_hidden_sitecustomize() -> None:
    """Only one module can have this name, and the environment may have had its own."""
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
try:
    _run_the_hidden_sitecustomize()
finally:
    _guard()
