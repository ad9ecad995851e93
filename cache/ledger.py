"""Counts the bytes that caches hold. Sequences and the tree share storage, so bytes are counted where they live."""


class Ledger:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def fits(self, nbytes: int) -> bool:
        return self.used + nbytes <= self.limit


class Lease:
    """Bytes on a ledger, given back when their holder is dropped."""

    def __init__(self, ledger: Ledger, nbytes: int) -> None:
        self._ledger = ledger
        self.nbytes = 0
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        self._ledger.used += nbytes - self.nbytes
        self.nbytes = nbytes

    def __del__(self) -> None:
        self.resize(0)
