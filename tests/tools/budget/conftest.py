import pytest

from router.tools.budget import lookup


@pytest.fixture(autouse=True)
def no_transformers(monkeypatch):
    """As in the base install, whatever else this environment holds."""
    monkeypatch.setattr(lookup, "find_spec", lambda name: None)
