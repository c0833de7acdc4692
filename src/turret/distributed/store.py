"""Open the store at which launched ranks meet. By itself, torch would have it listen on every interface."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from itertools import chain

import torch.distributed as dist

from turret.distributed.transport.collectives import CONNECTING
from turret.errors import TurretError

_SIOCGIFADDR = 0x8915  # Linux's request for the IPv4 address of an interface


def open_store(host: str, port: int, rank: int, size: int) -> dist.Store:
    """Connect to the store at `host`. Rank 0 starts it."""
    addresses, listener = _resolved(host), None
    is_alias = host != "localhost" and host not in addresses and all(ip_address(a).is_loopback for a in addresses)
    if addresses and is_alias:  # Debian gives a host's own name a loopback address, which other hosts cannot reach
        addresses = _of_interface() or addresses
        host = addresses[0]
    if rank == 0 and (listener := _listen(host, port, addresses)):
        host = listener.getsockname()[0]
    return dist.TCPStore(
        *(host, port, size, rank == 0, CONNECTING),
        multi_tenant=True,
        master_listen_fd=listener.detach() if listener else None,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )


def _resolved(host: str) -> list[str]:
    """Return the addresses of `host`, IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted((str(each[4][0]) for each in found), key=lambda address: ":" in address)


def _of_interface() -> list[str]:
    """Return the address of the interface that the user has chosen for Gloo, if there is one."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        return [socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])]
    return []


def _of_gloo() -> Iterator[str]:
    yield from _of_interface() or _resolved(socket.gethostname())


def _listen(host: str, port: int, addresses: list[str]) -> socket.socket | None:
    """Listen at the job's address. If that is forwarded to this host, as to a container, listen where Gloo does."""
    for address in chain(addresses, _of_gloo()):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # torch shares a store of this process, or reports the clash
                return None
    raise TurretError(
        f"Rank 0 cannot listen at {host}, port {port}. Set MASTER_ADDR to an address of its host, and MASTER_PORT to a "
        "port above 1023."
    )
