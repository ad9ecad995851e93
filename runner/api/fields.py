"""Reads typed, bounded values out of a JSON body. Every complaint names its field."""

import math
from collections.abc import Iterator
from typing import Any

from mlxrunner.request import RequestError

_NAMES = {str: "a string", bool: "true or false", list: "an array", dict: "an object", int: "an integer"}
_LARGEST_INTEGER = 2**64


class Fields:
    """null counts as absent throughout."""

    def __init__(self, values: Any, path: str = "", *, status: int = 400, any_case: bool = False) -> None:
        self.path, self._status, self._any_case = path, status, any_case
        if not isinstance(values, dict):
            raise RequestError(status, f"{path or 'the body'} must be a JSON object", path or None)
        self.raw: dict[str, Any] = values
        self._values = {key.lower(): value for key, value in values.items()} if any_case else values

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def error(self, key: str, complaint: str) -> RequestError:
        return RequestError(self._status, f"{self.name(key)} {complaint}", self.name(key))

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, *kinds: type, default: Any = None, required: bool = False) -> Any:
        value = self._values.get(key)
        if value is None:
            if required:
                raise self.error(key, "is required")
            return default
        if kinds and type(value) not in kinds:
            raise self.error(key, "must be " + " or ".join(_NAMES.get(kind, "a number") for kind in kinds))
        return value

    def string(self, key: str, default: str | None = None) -> str:
        """Required unless there is a default."""
        return str(self.get(key, str, default=default, required=default is None))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default=default))

    def number(self, key: str, default: float, low: float = -math.inf, high: float = math.inf) -> float:
        value = self._values.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.error(key, f"must be a number{_span(low, high)}")
        return float(value)

    def integer(self, key: str, default: int, low: float = -math.inf, high: float = math.inf) -> int:
        value = self._values.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or value % 1 or not low <= value <= high or abs(value) > _LARGEST_INTEGER:
            raise self.error(key, f"must be an integer{_span(low, high)}")
        return int(value)

    def child(self, key: str, *, required: bool = False) -> "Fields":
        return self._nested(self.get(key, dict, default={}, required=required), key)

    def children(self, key: str, most: int, *, required: bool = True) -> Iterator["Fields"]:
        items = self.get(key, list, default=[], required=required)
        if len(items) > most or (required and not items):
            raise self.error(key, f"must have {int(required)} to {most} entries")
        return (self._nested(item, f"{key}[{i}]") for i, item in enumerate(items))

    def _nested(self, values: Any, key: str) -> "Fields":
        return Fields(values, self.name(key), status=self._status, any_case=self._any_case)

    def strings(self, key: str, most: int, longest: int) -> list[str]:
        """An array of strings, or one string alone."""
        value = self.get(key, list, str, default=[])
        items: list[str] = [value] if isinstance(value, str) else value
        if len(items) > most or not all(isinstance(item, str) and len(item) <= longest for item in items):
            raise self.error(key, f"must be at most {most} strings of at most {longest} characters")
        return items


def _span(low: float, high: float) -> str:
    return f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
