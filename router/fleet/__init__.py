"""The backends: their identity, health, metrics and event streams."""
