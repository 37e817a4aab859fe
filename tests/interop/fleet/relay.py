"""A network between one gateway and one server, which can fail."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, server):
        self.server, self.sockets, self.is_cut = server, [], False
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        hang_up(self.listener)
        for each in [self.listener, *self.sockets]:
            each.close()

    def via(self, url):
        return url.replace(f":{self.server.port}", f":{self.port}")

    def cut(self):
        self.is_cut = True
        hang_up(*self.sockets)

    def mend(self):
        self.is_cut = False

    def accept(self):
        with suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                threading.Thread(target=self.serve, args=[near], daemon=True).start()

    def serve(self, near):
        with suppress(OSError), near, socket.socket() as far:
            self.sockets += [near, far]
            if not self.is_cut:
                far.connect(("127.0.0.1", self.server.port))
                back = threading.Thread(target=pump, args=[far, near, self.answer], daemon=True)
                back.start()
                pump(near, far, self.request)
                back.join()

    def request(self, _data, _near, _far):
        """Gives whether the bytes pass. Otherwise the connection ends."""
        return True

    def answer(self, _data, _far, _near):
        return True


def pump(source, sink, passes):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 16)) and passes(data, source, sink):
            sink.sendall(data)
    hang_up(source, sink)


def hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
