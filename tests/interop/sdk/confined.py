"""`confined.py HOST:PORT SCRIPT ARGUMENTS` runs a script that may reach only that address.

It ends with status 3 before any other look-up, connection or child process, also in a background
thread or at exit, where an exception would be swallowed.
"""

import os
import runpy
import sys

_, address, *sys.argv = sys.argv
host, port = address.split(":")


def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        target = args[1]
    elif event.startswith(("socket.getaddrinfo", "socket.gethostby", "subprocess.Popen")):
        target = args[:2]
    else:
        return
    if target not in (None, (host, int(port)), (host.encode(), int(port))):
        print(f"not allowed: {event} {target}", file=sys.stderr, flush=True)
        os._exit(3)


sys.addaudithook(watch)
runpy.run_path(sys.argv[0], run_name="__main__")
