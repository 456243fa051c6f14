"""What makes a run repeatable: seeds for `random`, NumPy and torch, and the choice of kernels."""

import hashlib
import random


def derive(seed: int, *purpose: object) -> int:
    """Return a 63-bit seed that depends only on the arguments."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def rank_seed(seed: int, rank: int) -> int:
    """Rank 0 keeps the seed, so one rank draws what a plain script would."""
    return seed if rank == 0 else derive(seed, "rank", rank)


def seed_host(seed: int) -> None:
    """Seed the generators on the CPU. This is cheap enough to do for every batch."""
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    import torch

    seed_host(seed)
    torch.manual_seed(seed)


def reseed_untouched(old: int, new: int) -> None:
    """Reseed the generators that nobody has seeded or drawn from since they got the seed `old`."""
    import numpy as np
    import torch

    if random.getstate() == random.Random(old).getstate():
        random.seed(new)
    if str(np.random.get_state()) == str(np.random.RandomState(old % 2**32).get_state()):
        np.random.seed(new % 2**32)
    if torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(old).get_state()):
        torch.manual_seed(new)


def use_deterministic_kernels() -> None:
    import torch

    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # timing would pick the kernels
    # It costs a kernel for each `torch.empty`, and only helps code that reads what it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
