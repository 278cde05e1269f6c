"""Who serves a request. No I/O."""
