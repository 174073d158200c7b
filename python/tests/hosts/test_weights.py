import itertools

import pytest

torch = pytest.importorskip("torch", reason="needs torch: run scripts/test-hosts")

from kvmesh.connectors._weights import Shard, checksums, digest  # noqa: E402


def of(tensor):
    return digest([checksums([Shard("weight", tensor)])])


def random_tensor(shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_flipped_bit_and_every_swap_changes_the_digest(dtype):
    tensor = random_tensor((2, 3, 4), dtype)
    variants = [tensor, tensor.flip(0), tensor.flip(1), tensor.flip(2), tensor.view(2, 4, 3)]
    for byte, bit in itertools.product(range(tensor.nbytes), range(8)):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8).view(-1)[byte] ^= 1 << bit
    assert len(set(map(of, variants))) == len(variants)


@pytest.mark.parametrize("shape", [(12,), (600, 402), (4, 6, 8)])
def test_shards_and_their_copies_add_up_to_the_whole(shape):
    tensor = random_tensor(shape)
    for axis, extent in enumerate(shape):
        ranks = [
            checksums(
                [Shard("weight", half, tuple(first * (at == axis) for at in range(len(shape))))]
            )
            for half, first in zip(tensor.chunk(2, axis), (0, extent // 2), strict=True)
        ]
        assert digest(ranks) == digest(ranks * 2) == of(tensor)


def test_shards_of_unknown_origin_count_in_the_order_of_their_ranks():
    ranks = [checksums([Shard("weight", half)]) for half in random_tensor((4, 4)).chunk(2)]
    assert len({digest(ranks), digest(ranks[::-1]), digest(ranks[:1]), digest(ranks[1:])}) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_and_a_cpu_agree():
    tensor = random_tensor((3000, 2000))
    assert of(tensor.cuda()) == of(tensor)
