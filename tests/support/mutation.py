"""Seeded damage to bytes."""

HUGE_VARINTS = [b"\xfe" + b"\xff" * length + b"\x01" for length in (3, 4, 7, 8)]


def mutate(data, random):
    """A flipped bit, a cut, a lost or doubled stretch, or a huge number in place of a small one."""
    at = random.randrange(len(data))
    before, after = data[:at], data[at + 1 :]
    huge = random.choice([*HUGE_VARINTS, b"\xff" * 9 + b"\x01", b"\x7f\xff\xff\xff"])
    return random.choice(
        [
            before + bytes([data[at] ^ 1 << random.randrange(8)]) + after,
            before,
            before + after[random.randrange(8) :],
            before + data[max(0, at - 8) :],
            before + huge + after,
            (before + huge + data[at + len(huge) :])[: len(data)],
        ]
    )
