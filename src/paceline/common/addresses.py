"""This machine on the network: whether an address means it, and a port of its own for a job."""

import ipaddress
import re
import socket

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


def reserve_port(address: str) -> socket.socket:
    """Bind a free port without listening.

    A server that is told its number can still take it, by SO_REUSEADDR, as torch's do. The kernel
    gives it to nobody who asks for any free port, which it would once the socket is closed.
    """
    reserved = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((address, 0))
    return reserved
