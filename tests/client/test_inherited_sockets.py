"""What a forked child does with the connections that it inherited."""

import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, os, socket, sys, uvloop
from shardkv_net import sockets

async def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connected = await sockets.connect(*listener.getsockname())
        descriptor, (far, _) = connected.fileno(), listener.accept()
    transport, _ = await asyncio.get_running_loop().create_connection(
        asyncio.Protocol, sock=connected
    )
    (dropped, tell), (wait, parent_alive) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(parent_alive)
        try:
            os.write(descriptor, b"child")
        except OSError:
            pass
        os.write(tell, b".")
        os.read(wait, 1)
        os._exit(0)
    os.close(tell)
    assert os.read(dropped, 1)
    transport.write(b"parent")
    transport.close()
    far.settimeout(30)  # The end comes only if the child, which lives on, has let go.
    print(await asyncio.to_thread(far.makefile().read))

{"asyncio": asyncio, "uvloop": uvloop}[sys.argv[1]].run(main())
"""


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_child_lets_go_of_a_connection_and_the_parent_keeps_it(loop):
    done = subprocess.run([sys.executable, "-c", SCRIPT, loop], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("parent\n", 0), done.stderr
