"""The library never aborts or hangs the process that hosts it."""

import signal
import subprocess
import threading

import pytest

import kvmesh
from support import PATIENCE, free_address, pause, python_command, run_python


def test_it_runs_without_loading_cuda_verbs_torch_or_numpy_or_taking_signals():
    script = """
        import re, sys
        def caught():
            return re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1][-8:]
        before = caught()
        import kvmesh, kvmesh.compat.store, kvmesh.compat.engine, kvmesh.compat.allocator
        needed = open("/proc/self/maps").read()
        with kvmesh.embedded("1MiB") as client:
            client.put("a", b"x")
            assert client.get("a") == b"x"
            assert "libcuda" not in open("/proc/self/maps").read()
            assert caught() == before
        assert "libibverbs" not in needed
        print(sorted({"torch", "numpy"} & set(sys.modules)))
    """
    assert run_python(script) == "[]"


def test_a_closed_client_refuses_every_call(client):
    handle = client.with_options(namespace="other")
    client.put("a", b"x")
    lookup = client.lookup(["a"])
    client.close()
    client.close()
    lookup.release()
    for call in (
        lambda: client.put("a", b"x"),
        lambda: client.get_into("a", bytearray(1)),
        lambda: client.register(bytearray(1)),
        lambda: handle.lookup(["a"]),
        handle.keys,
    ):
        with pytest.raises(kvmesh.ClosedError):
            call()


def test_closing_ends_a_call_that_another_thread_is_blocked_in():
    client = kvmesh.Client(free_address(), wait=False, timeout="1h")
    closer = threading.Timer(0.2, client.close)
    closer.start()
    with pytest.raises(kvmesh.ClosedError):
        client.get("a")
    closer.join()


def test_a_forked_child_is_refused_the_parents_handles_and_opens_its_own():
    script = """
        import asyncio, os, sys, threading, warnings, kvmesh
        warnings.simplefilter("ignore", DeprecationWarning)
        cluster = kvmesh.LocalCluster("8MiB")
        client, engine = cluster.connect(), kvmesh.transfer.Engine("127.0.0.1:0")
        region = engine.allocate(4096)
        asyncio.run(kvmesh.AsyncClient(client).put("parent", b"1"))
        held = client.lookup(["parent"])
        def churn():
            while True:
                client.put("churn", bytes(100_000), replace=True)
        threading.Thread(target=churn, daemon=True).start()

        for serial in range(5):
            if (child := os.fork()) == 0:
                for call in (lambda: client.get("parent"), engine.next_notice, region.memory):
                    try:
                        call()
                    except kvmesh.ClosedError as error:
                        assert "fork" in str(error)
                    else:
                        sys.exit("an inherited handle worked")
                client.close()
                engine.close()
                own = kvmesh.AsyncClient(kvmesh.Client(cluster.address))
                asyncio.run(own.put(f"child-{serial}", own.blocking.get("parent")))
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        assert client.stat("parent").held and engine.peer(engine.address).regions()
        print(len(client.keys("child")))
    """
    assert run_python(script) == "5"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_exit_is_clean_with_work_in_flight(transport):
    script = """
        import asyncio, itertools, sys, threading, kvmesh
        client = kvmesh.embedded("64MiB", transport=sys.argv[1])
        stuck = kvmesh.Client(sys.argv[2], wait=False, timeout="1h")
        receiver, sender = kvmesh.transfer.Engine("127.0.0.1:0"), kvmesh.transfer.Engine()
        region, peer = receiver.register(bytearray(1 << 20)), sender.peer(receiver.address)
        busy = threading.Semaphore(0)
        def repeat(call):
            for serial in itertools.count():
                call(str(serial))
                busy.release()
        for call in (
            lambda key: client.put(key, bytes(1 << 20)),
            lambda key: client.exists([key]),
            lambda key: peer.submit_write([bytes(1 << 20)], [region.address]).wait(),
            lambda key: receiver.next_notice(),
            lambda key: stuck.get(key),
            lambda key: asyncio.run(kvmesh.AsyncClient(stuck).get(key)),
        ):
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        for _ in range(100):
            busy.acquire()
        unfinished = [peer.submit_write([bytes(1 << 20)], [region.address]) for _ in range(50)]
        print("leaving")
    """
    assert run_python(script, transport, free_address()) == "leaving"


def test_an_exit_handler_can_still_use_its_client(cluster):
    script = """
        import atexit, sys, kvmesh
        client = kvmesh.Client(sys.argv[1], namespace="exit")
        atexit.register(lambda: print(client.put("last words", b"x")))
    """
    assert run_python(script, cluster.address) == "True"


@pytest.mark.parametrize(
    ("paused", "call"),
    [
        ("master", "client.get('a')"),
        ("master", "client.put('b', b'x')"),
        ("master", "kvmesh.Client(sys.argv[1])"),
        ("store", "client.put('b', bytes(1 << 20))"),
        ("store", "engine.peer(store).write([b'x'], [1])"),
        ("store", "engine.peer(store).submit_write([b'x'], [1]).wait()"),
        ("store", "engine.next_notice()"),
    ],
)
def test_ctrl_c_interrupts_a_blocked_call(processes, paused, call):
    script = f"""
        import os, signal, sys, threading, kvmesh
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = kvmesh.Client(sys.argv[1], transport="tcp", timeout="1h")
        engine = kvmesh.transfer.Engine(timeout="1h")
        client.put("a", b"x")
        store = client.stat("a").replicas[0].address
        print("ready", flush=True)
        sys.stdin.readline()
        try:
            # The timer runs only if the call has released the GIL.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            {call}
        except KeyboardInterrupt:
            print("interrupted")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(script, processes.address), **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            pause(getattr(processes, paused))
            assert child.communicate("\n", PATIENCE)[0] == "interrupted\n"
            assert child.returncode == 0
        finally:
            child.send_signal(signal.SIGKILL)
