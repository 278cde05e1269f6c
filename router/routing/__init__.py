"""The routing core: a request in, a plan out, and its outcome back. It has no HTTP server."""
