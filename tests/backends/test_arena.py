import random

import torch

from onediff_sd.backends.arena import Arena


def churn(device):
    """Fills tensors that come and go, keeps only a view of each, and checks that none overwrote another."""
    generator = random.Random(0)
    alive = {}
    addresses = []
    for value in range(100):
        dtype = generator.choice([torch.int8, torch.float16, torch.float32])
        alive[value] = torch.empty((generator.randrange(1, 900), 2), dtype=dtype, device=device).fill_(value).T
        addresses.append(alive[value].data_ptr())
        if len(alive) > 5:
            old = generator.choice(list(alive))
            assert (alive.pop(old) == old).all()
    return addresses


def test_the_measured_size_holds_every_tensor_and_is_used_again(device):
    with Arena(torch.empty(0, device=device)) as measuring:
        churn(device)
    assert 0 < measuring.size < 8 * 900 * 2 * 4

    memory = torch.empty(measuring.size, dtype=torch.uint8, device=device)
    with Arena(memory):
        offsets = [address - memory.data_ptr() for address in churn(device)]
    assert all(0 <= offset < measuring.size and offset % 512 == 0 for offset in offsets)


def test_what_does_not_fit_is_allocated_as_usual(device):
    with Arena(torch.empty(4096, dtype=torch.uint8, device=device)):
        churn(device)
        assert torch.empty((2,), dtype=torch.int8, device="meta").is_meta
