import os

import pytest

import kvmesh
from support import Processes

for name in [name for name in os.environ if name.startswith("KVMESH_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def cluster():
    with kvmesh.LocalCluster("128MiB") as cluster:
        yield cluster


@pytest.fixture
def client(cluster, request):
    with cluster.connect(namespace=request.node.nodeid) as client:
        yield client


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes
