"""Stands in for `ssh -L PORT:...`: forwards that loopback port to the loopback port in the first argument."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy_stream(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def forward_port(local_port, target_port):
    async def handle_connection(reader, writer):
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(copy_stream(reader, target_writer), copy_stream(target_reader, writer))

    await (await asyncio.start_server(handle_connection, "127.0.0.1", local_port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(forward_port(int(sys.argv[sys.argv.index("-L") + 1].partition(":")[0]), int(sys.argv[1])))
