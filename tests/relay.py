"""A slow link on 127.0.0.1: a TCP relay that delays all bytes, and limits their rate."""

import asyncio
import contextlib
import threading
import time

_PIECE = 1 << 15
_WINDOW = 64  # How many pieces of one connection may be on their way.


class _Direction:
    """One direction of the link. All connections share its rate."""

    def __init__(self, delay, bytes_per_second):
        self.delay, self.bytes_per_second = delay, bytes_per_second
        self.free_at, self.bytes = 0.0, 0

    async def carry(self, reader, writer):
        on_the_way = asyncio.Queue(_WINDOW)

        async def deliver():
            with contextlib.closing(writer):
                while (piece := await on_the_way.get()) is not None:
                    await asyncio.sleep(piece[0] - time.monotonic())
                    writer.write(piece[1])
                    await writer.drain()

        async def accept():
            with contextlib.suppress(OSError):
                while data := await reader.read(_PIECE):
                    self.bytes += len(data)
                    start = max(self.free_at, time.monotonic())
                    self.free_at = start + len(data) / self.bytes_per_second
                    await on_the_way.put((self.free_at + self.delay, data))
                    # A short queue at the link lets the connections take turns.
                    await asyncio.sleep(self.free_at - time.monotonic() - 0.02)
            await on_the_way.put(None)

        with contextlib.suppress(OSError):
            await asyncio.gather(accept(), deliver())


class Relay:
    """Passes connections on to a port of 127.0.0.1, with `delay` seconds added each way.

    `up.bytes` and `down.bytes` count what has gone to that port, and what has come from it.
    """

    def __init__(self, port, delay=0.05, bits_per_second=100e6):
        self.target = port
        self.up, self.down = (_Direction(delay, bits_per_second / 8) for _ in range(2))
        self.ready = threading.Event()
        self.thread = threading.Thread(target=lambda: asyncio.run(self.serve()), daemon=True)

    async def connect(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
            with contextlib.closing(far_writer):
                up, down = self.up.carry(reader, far_writer), self.down.carry(far_reader, writer)
                await asyncio.gather(up, down)

    async def serve(self):
        self.loop, self.done = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self.connect, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        self.ready.set()
        await self.done.wait()
        server.close()

    def __enter__(self):
        self.thread.start()
        self.ready.wait()
        return self

    def __exit__(self, *_):
        self.loop.call_soon_threadsafe(self.done.set)
        self.thread.join()
