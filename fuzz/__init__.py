"""Coverage-guided fuzzing of the parsers. See __main__.py."""
