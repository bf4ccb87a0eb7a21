"""Usage: client.py ADDRESS EXECUTABLE ARGUMENTS.

The warm parent runs `python ARGUMENTS` with that `sys.executable`, and this process ends the same way.
"""

import marshal
import os
import resource
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(marshal.dumps((sys.argv[2], sys.argv[3:], os.getcwd(), dict(os.environ))))
    status = marshal.load(connection.makefile("rb"))
if status < 0:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
