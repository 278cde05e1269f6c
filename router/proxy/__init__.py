"""The main port: admission, routing and relay."""
