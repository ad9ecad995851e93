"""Finds the first of some strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScan:
    """The string that ends first wins, so the result does not depend on how the text was cut."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.found: str | None = None
        self.held = ""  # what may yet become a stop string; once one is found, what followed it

    def push(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if not self._stops:
            return text
        text = self.held + text
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start, self.found = min(matches)
            self.held = text[end:]
            return text[:start]
        tails = (text[start:] for start in range(len(text)))
        self.held = next((tail for tail in tails if any(stop.startswith(tail) for stop in self._stops)), "")
        return text[: len(text) - len(self.held)]
