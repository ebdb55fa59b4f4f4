import asyncio

from aiohttp import web

from milena.workers.gateway.draining import Draining


def test_a_request_that_is_arriving_at_a_stop_is_answered_and_an_idle_connection_is_not_waited_for():
    async def main():
        has_begun = asyncio.Event()

        async def echo(request):
            has_begun.set()
            return web.Response(body=await request.read())

        draining = Draining(echo)
        server = web.Server(draining)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
        (_, idle), (reader, writer) = [await asyncio.open_connection(*listener.sockets[0].getsockname()) for _ in "12"]
        writer.write(b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\nab")
        await has_begun.wait()
        listener.close()
        finishing = asyncio.create_task(draining.finish(server, 600))
        await asyncio.sleep(0.2)
        writer.write(b"cd")
        async with asyncio.timeout(10):
            answer = await reader.read()
            await finishing
        idle.close(), writer.close()
        return answer

    assert asyncio.run(main()).endswith(b"\r\n\r\nabcd")
