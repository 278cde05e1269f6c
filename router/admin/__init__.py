"""The admin port: metrics, state and explanations."""
