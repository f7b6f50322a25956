"""Servers that only read a request, wait, and send a reply made beforehand: the floor under a transport.

They stand on the same libraries as Qi's, and poll as Qi does.
"""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from time import perf_counter
from types import SimpleNamespace

import grpc
import uvloop
from aiohttp import web

from qi_server import wire
from qi_server.transports import lerobot
from qi_server.transports.grpc import NAME, proto

HOST = "127.0.0.1"


@contextmanager
def bare_servers(actions, seconds):
    started, stop = Future(), threading.Event()
    thread = threading.Thread(target=uvloop.run, args=[serve(actions, seconds, started, stop)])
    thread.start()
    try:
        yield started.result()
    finally:
        stop.set()
        thread.join()


async def serve(actions, seconds, started, stop):
    async def compute():
        end = perf_counter() + seconds
        while perf_counter() < end:
            await asyncio.sleep(0)

    rest, rpc = rest_server(actions, compute), grpc_server(actions, compute)
    await rest.setup()
    await web.TCPSite(rest, HOST, 0).start()
    address = f"{HOST}:{rpc.add_insecure_port(f'{HOST}:0')}"
    await rpc.start()
    started.set_result(SimpleNamespace(rest=f"{HOST}:{rest.addresses[0][1]}", grpc=address, lerobot=address))
    while not stop.is_set():
        await asyncio.sleep(0)
    await asyncio.gather(rest.cleanup(), rpc.stop(1))


def rest_server(actions, compute):
    async def infer(request):
        while await request.content.readany():
            pass
        await compute()
        return web.Response(body=reply)

    app, reply = web.Application(), wire.pack({"actions": actions})
    app.router.add_post("/v1/infer", infer)
    return web.AppRunner(app, access_log=None)


def grpc_server(actions, compute):
    matrix = proto.Matrix(rows=len(actions), columns=actions.shape[1], values=actions.ravel())
    chunk, answer = (
        message.SerializeToString()
        for message in (proto.Chunk(actions=matrix), proto.Answer(chunk={"actions": matrix}))
    )
    pickled = lerobot.pickle_actions(actions, lerobot.Timed(0.0, 0, False, {}))
    pickled, computing = lerobot.proto.Pickle(data=pickled).SerializeToString(), asyncio.Queue()

    async def infer(*_):
        await compute()
        return chunk

    async def stream(_, context):
        while await context.read():
            await compute()
            await context.write(answer)

    async def accept(*_):
        return b""

    async def observe(_, context):
        while lerobot.proto.Piece.FromString(await context.read()).state != lerobot.proto.Piece.LAST:
            pass
        computing.put_nowait(asyncio.create_task(compute()))
        await asyncio.sleep(0)
        return b""

    async def get_actions(*_):
        await (await computing.get())
        return pickled

    unary = grpc.unary_unary_rpc_method_handler
    services = {
        NAME: {"Infer": unary(infer), "Stream": grpc.stream_stream_rpc_method_handler(stream)},
        lerobot.NAME: {
            "Ready": unary(accept),
            "SendPolicyInstructions": unary(accept),
            "SendObservations": grpc.stream_unary_rpc_method_handler(observe),
            "GetActions": unary(get_actions),
        },
    }
    handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    return grpc.aio.server(handlers=handlers, options=[("grpc.max_receive_message_length", -1)])
