"""What the benchmarks that run real processes share."""
