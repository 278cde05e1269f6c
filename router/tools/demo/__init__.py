"""The demo: two local engines, the router, and questions about pictures."""
