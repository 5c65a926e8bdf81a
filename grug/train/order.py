"""The order of the data, as a pure function that needs no table of the corpus and no state to resume."""

import hashlib

# Four rounds of a Feistel network with a good hash give a permutation that looks random.
ROUNDS = 4


def window_at(position: int, windows: int, seed: int) -> int:
    """Which of the corpus's windows is read `position`-th, from 0. Each pass reads all once, in an order of its own."""
    epoch, index = divmod(position, windows)
    half = max(1, ((windows - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    # The network permutes a range of up to four times `windows`. Following a cycle back into range keeps it one to one.
    while True:
        left, right = index >> half, index & mask
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "little") & mask)
        index = left << half | right
        if index < windows:
            return index
