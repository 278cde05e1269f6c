"""Which hosts an image may be fetched from. No I/O, and cheap to import."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

# What `ipaddress` calls global, in all or in some patch releases of Python, and is not public.
_NOT_PUBLIC = (
    ip_network("168.63.129.16/32"),  # Azure's platform services, inside every virtual network
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("224.0.0.0/4"),  # multicast
    ip_network("2001::/23"),  # includes Teredo tunnels
    ip_network("2002::/16"),  # 6to4 tunnels
    ip_network("3fff::/20"),  # documentation
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def check_allowed_host(text: str) -> str:
    """The normal spelling of a host name, an address or a CIDR range, or a ValueError."""
    host = _read_allowed_host(text)
    if isinstance(host, str) or host.num_addresses > 1:
        return str(host)
    return str(host.network_address)


def _read_allowed_host(text: str) -> str | IPv4Network | IPv6Network:
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    try:
        return ip_network(bare)
    except ValueError as error:
        if "host bits" in str(error):
            meant = ip_network(bare, strict=False)
            raise ValueError(f"{text!r} is not the start of a range; write {meant}") from None
    try:
        name = _normal_name(text.encode("idna").decode())
    except UnicodeError:
        name = ""
    labels = name.split(".")
    # Resolvers read a name that ends in a number, such as 127.1, as an address.
    if all(map(_LABEL.fullmatch, labels)) and not _NUMBER.fullmatch(labels[-1]):
        return name
    raise ValueError(
        f"{text!r} is not a host name, an IP address or a CIDR range; "
        "give it with no scheme, port, path or wildcard"
    )


def _normal_name(name: str) -> str:
    return name.lower().removesuffix(".")


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


class HostRules:
    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        hosts = [_read_allowed_host(text) for text in allowed_hosts]
        self._names = {host for host in hosts if isinstance(host, str)}
        self._networks = [host for host in hosts if not isinstance(host, str)]

    def trusts_name(self, name: str) -> bool:
        """Whether this name may lead to any address."""
        return _normal_name(name) in self._names

    def permits_address(self, text: str) -> bool:
        """Only the standard spellings pass: the system reads 0x7f.1 as an address too."""
        try:
            address = destination = ip_address(text)
        except ValueError:
            return False
        if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
            destination = IPv4Address(address.packed[-4:])  # where its packets end up
        return _is_public(destination) or any(
            address in network or destination in network for network in self._networks
        )
