"""Models that are only a config.json."""

import json

GEMMA_4 = {
    "model_type": "gemma4",
    "text_config": {"use_bidirectional_attention": "vision"},
    "vision_config": {"default_output_length": 280},
}
# 128 x 128 patches, and the start of the text: more than the local engine's default step.
HUGE_IMAGES = {"model_type": "paligemma", "vision_config": {"image_size": 1792}}
HUGE_IMAGE_TOKENS = 16_385


def saved(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(folder)
