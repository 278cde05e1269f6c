"""One interface to engines, and each kind of engine behind it."""
