"""Mock engines, and a router to put in front of them. The fixtures are in tests/conftest.py."""
