"""The address at which a host listens. Names and machines are made up, and nothing is sent."""

import socket
from ipaddress import ip_address

import pytest

from pegasus.backend import addresses
from pegasus.errors import Failure, UserError
from tests.distributed import CHIEF, WORKER
from tests.support import free_ports


@pytest.fixture
def names(monkeypatch):
    """Stands in for the name service."""
    known = {}

    def look_up(name, port, **_):
        if name not in known and not name[0].isdigit():
            raise socket.gaierror
        return [(None, None, None, "", (ip, port)) for ip in known.get(name, [name])]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def on_a_network(names, monkeypatch):
    """This machine has loopback and two other addresses, and reaches others from the first."""
    own = list(map(ip_address, ["192.0.2.2", "192.0.2.3"]))
    monkeypatch.setattr(addresses, "_is_own", lambda ip: ip.is_loopback or ip in own)
    monkeypatch.setattr(addresses, "_source", lambda _: own[0])


def test_ipv6_addresses_have_brackets():
    assert addresses.split(addresses.with_port(ip_address("::1"), 22)) == ("::1", 22)


def test_a_name_is_waited_for(names, monkeypatch):
    with pytest.raises(Failure, match="first:1 is still unknown"):
        addresses.resolve("first:1", 0)
    monkeypatch.setattr(addresses.time, "sleep", lambda _: names.update(first=["::1", CHIEF]))
    assert list(map(str, addresses.resolve("first:1", 60))) == [CHIEF, "::1"]


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "0:1"])
def test_every_interface_is_refused(address):
    with pytest.raises(UserError, match="means every interface"):
        addresses.resolve(address, 0)


def test_a_port_that_is_in_use():
    (port,), ips = free_ports(1), [ip_address(CHIEF)]
    assert addresses.of_coordinator(f"first:{port}", ips, False) == ips[0]
    with socket.create_server((CHIEF, port)), pytest.raises(UserError, match="Name a free port"):
        addresses.of_coordinator(f"first:{port}", ips, False)


@pytest.mark.parametrize(
    ("ip", "message"),
    [("192.0.2.1", "no address of this machine"), ("127.0.1.1", "other machines cannot reach")],
)
def test_a_first_host_that_the_others_would_not_find(on_a_network, ip, message):
    with pytest.raises(UserError, match=message):
        addresses.of_coordinator("first:1", [ip_address(ip)], spans_machines=True)


def test_a_worker_beside_the_first_host():
    assert str(addresses.of_worker(f"{WORKER}:1", [ip_address(CHIEF)])) == WORKER


@pytest.mark.parametrize(
    ("named", "chosen"),
    [
        (["192.0.2.3"], "192.0.2.3"),
        (["127.0.1.1", "192.0.2.3"], "192.0.2.3"),
        (["127.0.1.1"], "192.0.2.2"),  # As in Debian's /etc/hosts.
        (["192.0.2.1"], "192.0.2.2"),  # A gateway's, or the first host's.
        ([], "192.0.2.2"),
    ],
    ids=str,
)
def test_a_worker_listens_where_the_others_reach_it(on_a_network, names, named, chosen):
    names["second"] = named
    assert str(addresses.of_worker("second:1", [ip_address("192.0.2.1")])) == chosen
