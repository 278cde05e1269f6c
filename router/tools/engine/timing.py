"""How long a step would take for Qwen3-VL-8B in bfloat16 on one H100 SXM. No I/O.

This is a roofline from published shapes and peak rates. The efficiencies and the overhead are
assumptions, not measurements.
"""

import math

from router.tools.engine.scheduler import Step

# NVIDIA's data sheet: dense bfloat16 FLOP/s, and bytes/s of HBM3.
PEAK_FLOPS = 989e12
PEAK_BANDWIDTH = 3.35e12

# Assumed: the share of each peak that kernels reach, and scheduling and sampling per pass.
TEXT_FLOPS = 0.55 * PEAK_FLOPS
VISION_FLOPS = 0.40 * PEAK_FLOPS
BANDWIDTH = 0.80 * PEAK_BANDWIDTH
PASS_OVERHEAD_S = 0.001

# The model's config.json: 32 query heads and 8 KV heads, each 128 wide.
LAYERS, WIDTH, KV_WIDTH, MLP_WIDTH, VOCABULARY = 36, 4096, 1024, 12288, 151_936
VISION_LAYERS, VISION_WIDTH, VISION_MLP_WIDTH = 27, 1152, 4304

# Its image processor: 16-pixel patches, merged two by two, within these areas.
PATCHES_PER_TOKEN, TOKEN_EDGE_PIXELS = 4, 32
MIN_PIXELS, MAX_PIXELS = 65_536, 16_777_216

PARAMETERS = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * MLP_WIDTH)
VISION_PARAMETERS = VISION_LAYERS * VISION_WIDTH * (4 * VISION_WIDTH + 2 * VISION_MLP_WIDTH)
KV_BYTES_PER_TOKEN = LAYERS * KV_WIDTH * 2 * 2

# Assumed: what is left of 80 GB after the weights, activations and vLLM's margin.
KV_TOKENS = int(56e9 / KV_BYTES_PER_TOKEN)

READ_WEIGHTS_S = 2 * (PARAMETERS + VOCABULARY * WIDTH) / BANDWIDTH
READ_KV_TOKEN_S = KV_BYTES_PER_TOKEN / BANDWIDTH
LINEAR_TOKEN_S = 2 * PARAMETERS / TEXT_FLOPS
ATTENTION_PAIR_S = 4 * LAYERS * WIDTH / TEXT_FLOPS


def step_seconds(step: Step) -> float:
    """Linear layers and attention each take the longer of their arithmetic and their reads."""
    tokens, attention_s = 0, 0.0
    for _, _, start, stop, _ in step.work:
        tokens += stop - start
        mean_context = (start + stop + 1) / 2
        if stop - start == step.passes:
            attention_s += step.passes * mean_context * READ_KV_TOKEN_S
        else:
            pairs = (stop - start) * mean_context
            attention_s += max(pairs * ATTENTION_PAIR_S, stop * READ_KV_TOKEN_S)
    linear_s = max(tokens * LINEAR_TOKEN_S, step.passes * READ_WEIGHTS_S)
    encoder_s = sum(encoder_seconds(item.length) for item in step.encode)
    return step.passes * PASS_OVERHEAD_S + linear_s + attention_s + encoder_s


def encoder_seconds(tokens: int) -> float:
    patches = tokens * PATCHES_PER_TOKEN
    attention = 4 * VISION_LAYERS * VISION_WIDTH * patches**2
    return (2 * VISION_PARAMETERS * patches + attention) / VISION_FLOPS


def image_tokens(width: int, height: int) -> int:
    """One token per 32x32 pixels, once the image is scaled into the allowed area."""
    edges = (width / TOKEN_EDGE_PIXELS, height / TOKEN_EDGE_PIXELS)
    fewest, most = MIN_PIXELS // TOKEN_EDGE_PIXELS**2, MAX_PIXELS // TOKEN_EDGE_PIXELS**2
    tokens = math.prod(map(round, edges))
    if fewest <= tokens <= most:
        return tokens
    target, to_whole = (fewest, math.ceil) if tokens < fewest else (most, math.floor)
    scale = math.sqrt(target / math.prod(edges))
    return math.prod(max(1, to_whole(edge * scale)) for edge in edges)
