"""The least `max_num_batched_tokens` that fits a model's largest media item."""
