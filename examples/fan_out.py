"""Ask several slow services one question, and rank their answers.

    python examples/fan_out.py "why do cats purr"

The services are small servers on this machine, and one of them never answers. `rank` reads like
step-by-step code, and takes about as long as its slowest branch.
"""

import asyncio
import contextlib
import sys
import time
import zlib

import numpy as np

import aiorun

SERVICES = {  # name: (seconds to answer, the answer)
    "encyclopedia": (0.30, "cats purr when their larynx muscles twitch as they breathe"),
    "forum": (0.20, "my dog barks at the postman every morning"),
    "vet": (0.25, "why cats purr: cats purr when content, and to soothe themselves"),
    "archive": (None, ""),
}


@aiorun.op(concurrent=True, timeout=0.5)
async def ask(port, question):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"{question}\n".encode())
        return (await reader.readline()).decode().strip()


@aiorun.op(pure=True)
def embed(text, size=512):
    """Count the text's three-letter pieces, in hashed buckets."""
    pieces = [zlib.crc32(text[at : at + 3].encode()) % size for at in range(len(text) - 2)]
    return np.bincount(np.array(pieces, int), minlength=size)


def unit(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


@aiorun.function
def rank(question, ports):
    answers = [ask(port, question).catch(OSError, "") for port in ports]  # a timeout is an OSError
    scores = unit(np.stack([embed(answer) for answer in answers])) @ unit(embed(question))
    return answers, scores, np.argsort(-scores)


def serve(seconds, answer):
    async def handle(reader, writer):
        # Some versions of asyncio print a traceback for each handler that Ctrl-C cancels.
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            await reader.readline()
            if seconds is None:
                await reader.read()  # until the client gives up
            else:
                await asyncio.sleep(seconds)
                writer.write(f"{answer}\n".encode())

    return asyncio.start_server(handle, "127.0.0.1", 0)


async def main(question):
    async with contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(await serve(*s)) for s in SERVICES.values()]
        ports = [server.sockets[0].getsockname()[1] for server in servers]
        start = time.perf_counter()
        answers, scores, order = await rank(question, ports)
        seconds = time.perf_counter() - start
    for index in order:
        print(f"{scores[index]:.2f}  {[*SERVICES][index]:<13}{answers[index] or '(no answer)'}")
    one_by_one = sum(delay or 0.5 for delay, _ in SERVICES.values())
    print(f"{seconds:.2f} s; asking one after another would wait {one_by_one:.2f} s")


if __name__ == "__main__":
    try:
        asyncio.run(main(" ".join(sys.argv[1:]) or "why do cats purr"))
    except KeyboardInterrupt:
        sys.exit(130)
