"""Who may call: anyone with the API key, or where there is none, the programs of this machine."""

import ipaddress
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from onediff_sd.serve.config import KEY_VARIABLE
from onediff_sd.serve.errors import ApiError


def check(headers: Mapping[str, str], api_key: str | None) -> None:
    if api_key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(token.strip().encode("latin-1"), api_key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            raise ApiError("Send the API key as `Authorization: Bearer KEY`.", status=401, code="invalid_api_key")
        return
    # Any web page can make a browser post to loopback. The browser then names that page in one of these two.
    urls = (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost"))
    if not all(map(_is_local, urls)):
        message = f"This request names another host. To serve those, start the server with {KEY_VARIABLE} set."
        raise ApiError(message, status=403, code="forbidden")


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
