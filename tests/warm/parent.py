"""Usage: parent.py LISTENER PACKAGE... Import the packages, then fork a child for each client, until stdin closes.

A child starts with the packages absent from `sys.modules`, and each comes back at once when the program imports it.
So the program decides whether safeops or the framework comes first, and import hooks run as they always do.
safeops itself is never preloaded.
"""

import builtins
import ctypes
import gc
import importlib.machinery
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types


class Preloaded:
    """An import hook that takes packages out of `sys.modules`, and puts each back when it is imported."""

    def __init__(self, packages):
        self.hidden = {package.partition(".")[0]: {} for package in packages}
        for name in list(sys.modules):
            if name.partition(".")[0] in self.hidden:
                self.hidden[name.partition(".")[0]][name] = sys.modules.pop(name)

    def find_spec(self, name, path=None, target=None):
        if name not in self.hidden:
            return None
        spec, first = importlib.machinery.PathFinder.find_spec(name), self.hidden[name][name].__spec__
        if spec is not None and spec.origin == first.origin:  # the program's own folder may shadow it
            spec.loader, spec.loader_state = self, first
        return spec

    def create_module(self, spec):
        return self.hidden[spec.name][spec.name]

    def exec_module(self, module):
        module.__spec__ = module.__spec__.loader_state
        sys.modules.update(self.hidden.pop(module.__name__))
        importlib.import_module("numpy")  # the framework imports it


def serve(listener):
    """Returns only in a child, with its client's request."""
    keepers = []
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        keepers = [pid for pid in keepers if not os.waitpid(pid, os.WNOHANG)[0]] + [os.fork()]
        if not keepers[-1]:
            listener.close()
            return start_child(client)
        client.close()
    os._exit(0)


def start_child(client):
    """This process stays as the child's keeper. It reports how the child ended, or kills it if the client is gone."""
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as file:
        request = marshal.load(file)
    child = os.fork()
    for number, stream in enumerate(streams):
        if not child:
            os.dup2(stream, number)
        os.close(stream)
    if not child:
        client.close()
        return request
    threading.Thread(target=lambda: (client.recv(1), os.kill(child, signal.SIGKILL))).start()
    try:
        client.sendall(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    finally:
        os._exit(0)


def reseed():
    """Each new interpreter has random streams of its own. Python's `random` sees to that by itself."""
    if "torch" in preloaded.hidden:
        preloaded.hidden["torch"]["torch"].default_generator.seed()
    if "numpy.random" in preloaded.hidden["numpy"]:
        preloaded.hidden["numpy"]["numpy.random"].seed()


def spare_preloaded_destructors():
    """Taking torch's C++ registries apart is half of a child's exit, and a cold run still tests that.

    C's exit handlers run last to first. So Python, and the libraries that the program loads, end as usual before this.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


def run(arguments):
    """Do what `python ARGUMENTS` does. The interpreter then exits in its usual way."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    try:
        if arguments[0] == "-m":
            sys.argv[:], sys.path[0] = ["-m", *arguments[2:]], os.getcwd()
            runpy._run_module_as_main(arguments[1])
        elif arguments[0] == "-c":
            sys.argv[:], sys.path[0] = ["-c", *arguments[2:]], ""
            exec(compile(arguments[1], "<string>", "exec"), vars(main))
        else:
            main.__file__ = os.path.abspath(arguments[0])
            sys.argv[:], sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
            with open(main.__file__, "rb") as file:
                source = file.read()
            exec(compile(source, main.__file__, "exec"), vars(main))
    except Exception as error:
        error.__traceback__ = error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    else:
        return
    sys.excepthook(sys.last_type, sys.last_value, sys.last_traceback)
    sys.exit(1)


gc.disable()
started_with = dict(os.environ)
for package in sys.argv[2:]:
    importlib.import_module(package)
set_by_imports = dict(os.environ.items() - started_with.items())
preloaded = Preloaded(sys.argv[2:])
sys.meta_path.insert(0, preloaded)
gc.freeze()  # a child's collector then leaves these objects, and their shared pages, alone
gc.enable()
spare_preloaded_destructors()
print("ready", flush=True)

sys.executable, arguments, folder, variables = serve(socket.socket(fileno=int(sys.argv[1])))
os.chdir(folder)
os.environ.update({**variables, **set_by_imports})
reseed()
run(arguments)
