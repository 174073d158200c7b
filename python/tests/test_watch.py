import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvmesh


def test_a_watch_reports_what_exists_and_then_what_changes(client):
    client.put("old", b"x")
    with client.watch(client.host, existing=True) as watch:
        client.put_many(["a", "ключ"], [b"x", b"y"])
        client.remove("a")
        events = [next(watch) for _ in range(5)]
        assert watch.poll(0.1) == []
    assert [(event.kind, event.key) for event in events] == [
        ("stored", "old"),
        ("synced", ""),
        ("stored", "a"),
        ("stored", "ключ"),
        ("removed", "a"),
    ]
    last = events[-1]
    assert (last.namespace, last.host, last.tier) == (client.namespace, client.host, "dram")
    assert last.index > events[2].index
    assert client.prefix_by_host(["old", "ключ", "a"]) == {client.host: 2}


def test_only_a_watch_of_all_namespaces_sees_another(client):
    with client.watch() as own, client.watch(all_namespaces=True) as every:
        client.with_options(namespace="elsewhere").put("theirs", b"x")
        client.put("ours", b"x")
        assert any(event.key == "theirs" for event in every)
        assert next(own).key == "ours"


@pytest.mark.parametrize("closed", ["watch", "client"])
def test_closing_ends_a_wait_on_another_thread(client, closed):
    watch = client.watch()
    with ThreadPoolExecutor() as pool:
        events = pool.submit(list, watch)
        time.sleep(0.2)
        {"watch": watch, "client": client}[closed].close()
        assert events.result(60) == []
    with pytest.raises(kvmesh.ClosedError):
        watch.poll()


def test_ctrl_c_ends_a_wait_and_loses_nothing(client):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with client.watch() as watch:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                watch.poll()
            client.put("after", b"x")
            assert next(watch).key == "after"
    finally:
        signal.signal(signal.SIGALRM, previous)
