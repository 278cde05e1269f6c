"""The four public APIs: requests, layouts, replies, usage and errors. No I/O."""
