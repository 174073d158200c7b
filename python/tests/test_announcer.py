"""What the announcer remembers when it has more blocks than its limit on absent ones."""

from types import SimpleNamespace

import pytest

import kvmesh
from kvmesh.connectors import _announcer
from support import eventually

CHAIN = [f"block{at}" for at in range(8)]


class Router:
    """Like real ones, it drops a block whose parent it lacks."""

    memory_medium, disk_medium = "memory", "disk"

    def __init__(self):
        self.blocks, self.removals = set(), 0

    def namespace(self):
        return "default"

    def block_name(self, key):
        return key

    def stored(self, description, medium):
        return True, int(description)

    def removed(self, description, medium):
        return False, int(description)

    def publish(self, events):
        for is_stored, at in events:
            if not is_stored:
                self.blocks.discard(at)
                self.removals += 1
            elif at == 0 or at - 1 in self.blocks:
                self.blocks.add(at)


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(_announcer, "_MAX_ABSENT_BLOCKS", 4)
    with kvmesh.embedded("8MiB") as client:
        yield client


def describe(announcer, places):
    announcer.describe(lambda: ((CHAIN[at], b"%d" % at) for at in places))


def test_every_block_is_announced_again_after_a_reset(client):
    router = Router()
    announcer = _announcer.Announcer(SimpleNamespace(client=client), router)
    for at, key in enumerate(CHAIN):
        client.put(key, b"x")
        describe(announcer, [at])
        eventually(lambda at=at: at in router.blocks)
    announcer.repeat()
    eventually(lambda: router.removals == len(router.blocks) == len(CHAIN))


def test_a_forgotten_parent_is_announced_before_its_children(client):
    router = Router()
    announcer = _announcer.Announcer(SimpleNamespace(client=client), router)
    describe(announcer, [0])
    describe(announcer, range(1, 4))
    describe(announcer, [7])
    eventually(lambda: announcer.knows(CHAIN[7]) and not announcer.knows(CHAIN[0]))
    describe(announcer, range(4))
    eventually(lambda: announcer.knows(CHAIN[0]))
    client.put_many(CHAIN[:4], [b"x"] * 4)
    eventually(lambda: router.blocks >= {0, 1, 2})
