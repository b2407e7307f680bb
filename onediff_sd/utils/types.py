"""Names for the shapes of data that recur, where the members' types depend on their keys or places."""

from typing import Any

Args = tuple[Any, ...]  # a call's positional arguments
Kwargs = dict[str, Any]  # a call's arguments by name
JsonObject = dict[str, Any]  # as `json` reads and writes it
