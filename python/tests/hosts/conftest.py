import pytest

from support import Processes


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Makes a tiny model for vLLM, once for each family and seed."""
    from vllm_engine import in_child
    from vllm_models import write_model

    folders = {}

    def model(family="llama", seed=0):
        if (family, seed) not in folders:
            folders[family, seed] = tmp_path_factory.mktemp("model")
            in_child(write_model, folders[family, seed], family, seed)
        return folders[family, seed]

    return model


@pytest.fixture
def pool():
    with Processes("256MiB") as processes:
        yield processes
