"""What vLLM says: the four APIs, layouts, event frames, usage and errors. No I/O."""
