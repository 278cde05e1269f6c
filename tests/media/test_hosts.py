"""The rule alone: nothing here opens a socket."""

import pytest

from router.media.hosts import HostRules, check_allowed_host

NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.31.255.255
    192.0.0.8 192.168.1.1 198.18.0.1 203.0.113.5 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00:ec2::254 fec0::1 ff0e::1 2001:db8::1
    ::ffff:127.0.0.1 ::ffff:a00:1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8
    2002:7f00:1:: 2001:0:4136:e378::1
    2130706433 0x7f000001 0x7f.1 0177.0.0.1 127.1 010.0.0.1 localhost
"""
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"


def test_only_public_addresses_pass_by_default():
    addresses = f"{NOT_PUBLIC} {PUBLIC}".split()
    assert list(filter(HostRules([]).permits_address, addresses)) == PUBLIC.split()


def test_allowed_addresses_and_ranges_pass_and_no_others():
    rules = HostRules(["10.1.0.0/16", "192.168.1.1", "fd00::/64"])
    allowed = ["10.1.2.3", "::ffff:10.1.2.3", "192.168.1.1", "fd00::5"]
    others = ["10.2.0.1", "192.168.1.2", "fd01::5", "127.0.0.1"]
    assert list(filter(rules.permits_address, allowed + others)) == allowed


def test_a_name_matches_whole():
    rules = HostRules(["Images.Internal"])
    assert rules.trusts_name("images.internal.")
    assert not rules.trusts_name("a.images.internal")
    assert not rules.trusts_name("images.internal.example")


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("Minio.Svc.", "minio.svc"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("10.0.0.1/32", "10.0.0.1"),
        ("10.0.0.0/8", "10.0.0.0/8"),
        ("[::1]", "::1"),
    ],
)
def test_allowed_hosts_are_normalised(text, normal):
    assert check_allowed_host(text) == normal


@pytest.mark.parametrize(
    "text", ["", "http://a", "a:80", "*.a", "a b", "a..b", "127.1", "0x7f000001", "10.0.0.0/33"]
)
def test_bad_allowed_hosts_are_refused(text):
    with pytest.raises(ValueError, match="not a host name"):
        check_allowed_host(text)


def test_a_range_with_host_bits_is_refused_with_the_cure():
    with pytest.raises(ValueError, match=r"write 10\.0\.0\.0/8"):
        check_allowed_host("10.1.2.3/8")
