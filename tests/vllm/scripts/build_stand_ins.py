"""Write the random-weight stand-in models into a folder. Runs in the engine's environment."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIDDEN = 128
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# `tojson` keeps key order, so a schema's order shows in the tokens, as it does for real models.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load_tokenizer() -> hf.PreTrainedTokenizerBase:
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def decoder_shape(tokenizer: hf.PreTrainedTokenizerBase) -> dict[str, int]:
    return {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }


def build_text_models(root: Path) -> None:
    tokenizer = load_tokenizer()
    shape = decoder_shape(tokenizer)
    configs = {
        "tiny-text": hf.LlamaConfig(**shape, head_dim=64),
        "tiny-window": hf.Gemma3TextConfig(
            **shape,
            head_dim=64,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=128,
        ),
        # Its convolution state is a Mamba group to vLLM. Mamba 2 itself crashes the CPU build
        # when the prefix cache is on.
        "tiny-mamba": hf.Lfm2Config(
            **shape, layer_types=["conv", "full_attention"], conv_dim=HIDDEN, block_dim=HIDDEN
        ),
    }
    for name, config in configs.items():
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)


def build_vision_model(folder: Path) -> None:
    tokenizer = load_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": VISION_TOKENS})
    start, end, image, video = tokenizer.convert_tokens_to_ids(VISION_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = hf.Qwen3VLConfig(
        text_config=decoder_shape(tokenizer)
        | {"head_dim": 128, "rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config={
            "depth": 1,
            "hidden_size": HIDDEN,
            "intermediate_size": 2 * HIDDEN,
            "out_hidden_size": HIDDEN,
            "num_heads": 2,
            "patch_size": 16,
            "deepstack_visual_indexes": [0],
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=True,
    )
    hf.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    patches = {"patch_size": 16, "merge_size": 2}
    pixels = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    hf.Qwen3VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(size=pixels, **patches),
        video_processor=hf.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def build_text_adapter(folder: Path, rank: int = 8) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {}
    for layer in range(2):
        module = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{module}.lora_A.weight"] = torch.randn(rank, HIDDEN)
        weights[f"{module}.lora_B.weight"] = torch.randn(HIDDEN, rank)
    save_file(weights, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    build_text_models(root)
    build_vision_model(root / "tiny-vision")
    build_text_adapter(root / "tiny-adapter")
