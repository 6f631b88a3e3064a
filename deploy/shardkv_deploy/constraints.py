"""The names that an authority may vouch for, as X.509 name constraints (RFC 5280, 4.2.1.10).

A host stands for itself alone. `*.example.com` stands for that domain and all below it, and
`10.0.0.0/16` for a network.
"""

import ipaddress
import re
from collections.abc import Iterable

from cryptography import x509

from shardkv_proto.errors import InvalidRequest

_HOST_NAME = re.compile(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


def alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not _HOST_NAME.fullmatch(host):
            raise InvalidRequest(f"{host!r} is not a host name or an IP address") from None
        return x509.DNSName(host)


def constraints_for(names: Iterable[str]) -> x509.NameConstraints:
    """The names must include a host name and an address: a kind that is left out is not limited."""
    subtrees = {name.lower(): _subtree(name.lower()) for name in names}
    permitted = list(dict.fromkeys(subtrees.values()))
    domains = [each.value for each in permitted if isinstance(each, x509.DNSName)]
    # A permitted name brings all that lies below it, which for a host `app` is every site in .app.
    excluded = [
        x509.DNSName(f".{domain}")
        for domain in domains
        if not any(
            name.endswith(f".{domain}") or (name.startswith("*.") and domain.endswith(name[1:]))
            for name in subtrees
        )
    ]
    return x509.NameConstraints(permitted, excluded or None)


def names_in(authority: x509.Certificate) -> list[str] | None:
    """What `constraints_for` was given, in effect. None if it may vouch for anything."""
    try:
        found = authority.extensions.get_extension_for_class(x509.NameConstraints).value
    except x509.ExtensionNotFound:
        return None
    excluded = {each.value for each in found.excluded_subtrees or ()}
    return [
        f"*.{each.value}"
        if isinstance(each, x509.DNSName) and f".{each.value}" not in excluded
        else str(each.value)
        for each in found.permitted_subtrees or ()
    ]


def covers(names: Iterable[str], host: str) -> bool:
    host = host.lower()
    for name in names:
        match _subtree(name), alternative_name(host):
            case x509.IPAddress(value=network), x509.IPAddress():
                if ipaddress.ip_address(host) in ipaddress.ip_network(network):
                    return True
            case x509.DNSName(value=domain), x509.DNSName():
                if host == domain or (name.startswith("*.") and host.endswith(f".{domain}")):
                    return True
    return False


def _subtree(name: str) -> x509.GeneralName:
    if "/" in name or isinstance(alternative_name(name), x509.IPAddress):
        try:
            return x509.IPAddress(ipaddress.ip_network(name))
        except ValueError:
            raise InvalidRequest(f"{name!r} is not a network, such as 10.0.0.0/16") from None
    if name.rpartition(".")[2].isdigit():  # Some browsers would refuse the whole authority.
        raise InvalidRequest(f"{name!r} is not a host name or an IP address")
    return x509.DNSName(name.removeprefix("*."))
