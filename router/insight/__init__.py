"""Why tokens were recomputed, and what more cache would buy. It does no I/O."""
