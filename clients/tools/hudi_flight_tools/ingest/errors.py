"""What stops an ingest, and what only stops one message."""


class IngestError(Exception):
    """The ingest cannot go on. The message says why, and what to do."""


class BadMessageError(Exception):
    """Some message of those at hand cannot be stored. Halving them finds which."""


class OvertakenError(Exception):
    """Another consumer has moved the table's offsets, so what was polled must be dropped."""
