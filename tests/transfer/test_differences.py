import random
from itertools import pairwise

import pytest
import torch

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.transfer.delta import apply_changes, find_changes, find_changes_in
from megatron_nvfp4.transfer.digest import Digests, total
from megatron_nvfp4.transfer.message import RegionUpdate, decode, encode
from megatron_nvfp4.transfer.regions import ORIGIN, Region

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_bytes(*shape, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator).to(device)


def whole(data):
    return Region("w", "uint8", ORIGIN, tuple(data.shape))


def random_region(outer, draw):
    start, stop = zip(*(sorted(draw.sample(range(size + 1), 2)) for size in outer.stop), strict=True)
    return outer._replace(start=start, stop=stop)


def digest(data, start=ORIGIN):
    digests = Digests(1, data.device)
    digests.add(0, data, start)
    return digests.read()[0]


def changed(data, share, seed=1):
    mask = torch.rand(data.shape, generator=torch.Generator().manual_seed(seed)) < share
    return data + mask.to(data.device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_digest_is_the_sum_that_its_definition_gives(device):
    def key(index, stream):
        state = (index + (stream << 40)) * 0x9E3779B97F4A7C15 % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    data = random_bytes(2, 35, 532)
    expected = total(
        (key(expert, 1) ^ key(row, 2) | 1) * (key(column // 4, 3) | 1) * (value << column % 4 * 8)
        for expert, matrix in enumerate(data.tolist())
        for row, values in enumerate(matrix)
        for column, value in enumerate(values)
    )
    assert digest(data.to(device)) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_the_digests_of_regions_add_up_however_a_tensor_is_cut(device):
    data, draw = random_bytes(4, 70, 600, device=device), random.Random(0)
    for _ in range(10):
        parts = whole(data).cut([random_region(whole(data), draw)])
        assert total(digest(data[part.within(whole(data))], part.start) for part in parts) == digest(data)


def test_the_digest_sees_every_flipped_bit_and_every_exchange():
    data = random_bytes(2, 3, 8)
    others = [data.flip(0), data.flip(1), data.roll(4, 2)]
    for place in range(data.numel()):
        for bit in range(8):
            others.append(data.clone())
            others[-1].view(-1)[place] ^= 1 << bit
    assert len({digest(other) for other in [data, *others]}) == len(others) + 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(3, 64, 2048), (1, 33, 7)])
@pytest.mark.parametrize("share", [0, 1e-5, 0.003, 0.3])
def test_changes_turn_any_region_of_the_old_bytes_into_the_new(device, shape, share):
    old, draw = random_bytes(*shape, device=device), random.Random(0)
    new, outer = changed(old, share), whole(old)
    [(region, changes)] = decode(encode([RegionUpdate(outer, find_changes(new, old))], old.device))
    assert len(changes.values) == (new != old).sum()
    for held in (outer, *(random_region(outer, draw) for _ in range(4))):
        copy = old.clone()
        for _ in range(2):
            apply_changes(changes, region, copy[held.within(outer)], held)
        expected = old.clone()
        expected[held.within(outer)] = new[held.within(outer)]
        assert torch.equal(copy, expected)


@pytest.mark.parametrize("share", [0.00002, 0.01, 0.3])
def test_spans_compared_together_have_the_changes_that_each_has_alone(device, share):
    old = random_bytes(400_000, device=device)
    new = changed(old, share)
    spans = [slice(*ends) for ends in pairwise([0, 8, 16, 5000, 5004, 6000, 200_000, 400_000])]
    new[spans[4]], new[spans[1]] = ~old[spans[4]], old[spans[1]]
    together = find_changes_in(new, old, spans)
    assert together[4] is None and together[1].nbytes == 0
    for changes, span in zip(together, spans, strict=True):
        if changes is not None:
            assert torch.equal(changes.positions(), (new[span] != old[span]).nonzero().view(-1))
            assert torch.equal(changes.values, new[span][changes.positions()])
        assert (changes is None) == (find_changes(new[span], old[span]) is None)


def test_distances_at_each_limit_survive():
    positions = torch.tensor([0, 1, 254, 255, 256, 32766, 32767, 32768, 100000]).cumsum(0)
    old = torch.zeros(200000, dtype=torch.uint8)
    assert torch.equal(find_changes(old.index_fill(0, positions, 1), old).positions(), positions)


def test_a_difference_that_is_no_smaller_than_its_tensor_is_not_made():
    old = random_bytes(1, 8, 128)
    assert find_changes(changed(old, 0.6), old) is None
    assert find_changes(changed(old, 0.4), old).nbytes < old.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_a_damaged_message_is_refused(device):
    data = random_bytes(1, 1100, 1000, device=device)
    message = encode([RegionUpdate(whole(data), data)], data.device)
    assert torch.equal(decode(message)[0].content, data)
    for place in (0, 16, 256, 5000, len(message) - 1):
        damaged = message.clone()
        damaged[place] ^= 1
        with pytest.raises(RunError, match=r"damaged|format"):
            decode(damaged)
    for size in (0, 256, 1000, len(message) - 256):
        with pytest.raises(RunError, match=r"cut short|damaged"):
            decode(message[:size])


@pytest.mark.parametrize("share", [0.0005, 0.03, 0.3])
def test_changes_that_are_found_a_few_at_a_time_are_the_same(device, monkeypatch, share):
    torch.manual_seed(0)
    old = torch.randint(256, (200_000,), dtype=torch.uint8, device=device)
    new = old + (torch.rand(len(old), device=device) < share)
    new[20_000:70_000] = old[20_000:70_000]  # for a long distance
    spans = [slice(0, 8000), slice(8000, 8016), slice(8016, 120_000), slice(120_000, 200_000)]
    at_once = find_changes_in(new, old, spans)
    monkeypatch.setattr("megatron_nvfp4.transfer.delta._FEWEST_WORDS_AT_ONCE", 7)
    monkeypatch.setattr("megatron_nvfp4.transfer.delta._BYTES_A_WORD_AT_ONCE", 2**30)
    found = find_changes_in(new, old, spans)
    torch.testing.assert_close(found, at_once, rtol=0, atol=0)
    assert found[2].positions().equal((new != old)[spans[2]].nonzero().view(-1))
