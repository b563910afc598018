"""A TCP relay on loopback that delays what passes through it."""

import asyncio
from contextlib import asynccontextmanager, suppress


class Relay:
    round_trip = 0.0

    def __init__(self, target_port):
        self.target_port = target_port
        self.connections = set()

    async def connect(self, from_browser, to_browser):
        self.connections.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target_port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._copy(from_browser, to_server), self._copy(from_server, to_browser))

    async def _copy(self, reader, writer):
        try:
            with suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    await asyncio.sleep(self.round_trip / 2)
                    writer.write(data)
                    await writer.drain()
        finally:
            writer.close()


@asynccontextmanager
async def relay_to(target_port):
    relay = Relay(target_port)
    server = await asyncio.start_server(relay.connect, "127.0.0.1", 0)
    relay.port = server.sockets[0].getsockname()[1]
    try:
        yield relay
    finally:
        server.close()
        for connection in relay.connections:
            connection.cancel()
        await asyncio.gather(*relay.connections, return_exceptions=True)
