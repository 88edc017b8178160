"""Chooses the one address at which each of several hosts listens."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Sequence

from pegasus import files, terminal
from pegasus.errors import Failure, UserError

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_RETRY_SECONDS = 1


def split(address: str) -> tuple[str, int]:
    name, _, port = address.rpartition(":")
    return name.strip("[]"), int(port)


def with_port(ip: Ip, port: int) -> str:
    return f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"


def resolve(address: str, timeout_secs: float) -> list[Ip]:
    """Waits for the name to be known. In Kubernetes that is some time after its pod starts."""
    deadline = time.monotonic() + timeout_secs
    with terminal.busy(f"looking up {address}"):
        while not (ips := _look_up(address)):
            if (left := deadline - time.monotonic()) <= 0:
                raise Failure(
                    f"The name in {address} is still unknown after {timeout_secs:g} s. Check its "
                    "spelling, or give the host's IP address."
                )
            time.sleep(min(_RETRY_SECONDS, left))
    if any(ip.is_unspecified for ip in ips):
        raise UserError(
            f"{address} means every interface, and hosts do not authenticate each other. Give "
            "the first host's address on a private network."
        )
    return ips


def of_coordinator(address: str, ips: Sequence[Ip], spans_machines: bool) -> Ip:
    """For the first host: returns the one of `ips` to listen at, and checks that it can."""
    if not (own := next(filter(_is_own, ips), None)):
        raise UserError(
            f"This is the first host, but {address} is no address of this machine. Check the "
            "hosts' numbers. If that address forwards to this machine, set "
            "JAX_COORDINATOR_BIND_ADDRESS to the IP:PORT that it forwards to."
        )
    if own.is_loopback and spans_machines:
        raise UserError(
            f"On this machine {address} means {own}, which other machines cannot reach. Give the "
            "first host's IP address in its place (under Slurm, as JAX_COORDINATOR_ADDRESS), or "
            "correct /etc/hosts."
        )
    with files.reported(f"listen at {address}", "Name a free port."):  # JAX would crash.
        socket.create_server((str(own), split(address)[1]), family=_family(own)).close()
    return own


def of_worker(address: str, coordinator: Sequence[Ip]) -> Ip:
    """Returns this host's named `address`, or else the one from which it reaches the first host.

    A name does not serve if it belongs to a gateway, or if /etc/hosts maps it to loopback.
    """
    source = _source(coordinator)
    for ip in filter(_is_own, _look_up(address)):
        if (ip.version, ip.is_loopback) == (source.version, source.is_loopback):
            return ip
    return source


def is_this_machine(address: str) -> bool:
    return any(map(_is_own, _look_up(address)))


def _look_up(address: str) -> list[Ip]:
    """Every host sorts them alike, since Gloo cannot mix IPv4 and IPv6."""
    try:
        found = socket.getaddrinfo(*split(address), type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []
    ips = (ipaddress.ip_address(entry[4][0]) for entry in found)
    return sorted(ips, key=lambda ip: (ip.is_loopback, ip.version))


def _is_own(ip: Ip) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        probe.bind((str(ip), 0))
        return not ip.is_unspecified
    return False


def _source(destinations: Sequence[Ip]) -> Ip:
    """Asks the routing table. Connecting a UDP socket sends nothing."""
    for ip in destinations:
        with contextlib.suppress(OSError), socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
            probe.connect((str(ip), 1))
            return ipaddress.ip_address(probe.getsockname()[0])
    raise Failure(f"This machine has no route to the first host, {destinations[0]}. Check both.")


def _family(ip: Ip) -> socket.AddressFamily:
    return socket.AF_INET6 if ip.version == 6 else socket.AF_INET
