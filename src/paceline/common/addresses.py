"""Tell whether an address means this machine."""

import ipaddress
import re

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:]+)\]|([-\w.]+))(?::[0-9]{1,5})?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own_host(header: str) -> bool:
    """Judge a request's Host header."""
    parts = _HOST_HEADER.fullmatch(header.lower())
    return parts is not None and is_loopback(parts[1] or parts[2])
