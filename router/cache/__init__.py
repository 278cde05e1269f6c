"""What each backend holds. No I/O."""
