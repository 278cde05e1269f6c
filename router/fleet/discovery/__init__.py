"""Finds backends and render servers in a file, in DNS and in Kubernetes."""

from router.fleet.discovery.census import Census, discover_once
from router.fleet.discovery.source import KINDS, DiscoveryError

__all__ = ["KINDS", "Census", "DiscoveryError", "discover_once"]
