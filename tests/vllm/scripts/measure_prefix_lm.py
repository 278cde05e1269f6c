"""Writes what vLLM and the router make of the largest media items of stand-in Gemma models.

The stand-ins have transformers' default configurations and processors, and no weights. This runs
in vLLM's environment, since their processors need torchvision.
"""

import json
import sys
from pathlib import Path

import msgspec
import transformers as hf
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal import MULTIMODAL_REGISTRY

sys.path.append(str(Path(__file__).parents[3]))
from router.tools.budget.lookup import look_up

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # like Gemma's, it has a token for each digit
CASES = {
    "gemma-4": ("gemma4", {}),
    "gemma-4, large images": ("gemma4", {"max_soft_tokens": 1120}),
    "gemma-3": ("gemma3", {}),
    "gemma-3, crops": ("gemma3", {"do_pan_and_scan": True}),
}


def load_tokenizer(*names: str) -> hf.PreTrainedTokenizerBase:
    tokens = {f"{name}_token": f"<|{name}|>" for name in names}
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER, extra_special_tokens=tokens)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    return tokenizer


def build_gemma_4(folder: Path) -> None:
    names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    tokenizer = load_tokenizer(*names)
    processor = hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(),
        tokenizer=tokenizer,
        video_processor=hf.Gemma4VideoProcessor(),
    )
    processor.save_pretrained(folder)
    hf.Gemma4Config(
        architectures=["Gemma4ForConditionalGeneration"],
        text_config={"use_bidirectional_attention": "vision"},
        vision_config={"default_output_length": 280},
        audio_config={},
        video_token_id=processor.video_token_id,
        eoa_token_index=tokenizer.eoa_token_id,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names},
    ).save_pretrained(folder)


def build_gemma_3(folder: Path) -> None:
    images = hf.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    hf.Gemma3Processor(images, load_tokenizer("image", "boi", "eoi")).save_pretrained(folder)
    hf.Gemma3Config(
        architectures=["Gemma3ForConditionalGeneration"], vision_config={"image_size": 896}
    ).save_pretrained(folder)


def measure(folder: Path, kwargs: dict) -> dict:
    config = ModelConfig(str(folder), dtype="float32", mm_processor_kwargs=kwargs)
    processor = MULTIMODAL_REGISTRY.create_processor(config)
    placeholders = {}
    for modality in processor.info.supported_mm_limits:
        [item] = processor.get_dummy_mm_inputs({modality: 1})["mm_placeholders"][modality]
        placeholders[modality] = item.length
    return {
        "ours": msgspec.to_builtins(look_up(str(folder), kwargs)),
        "prefix_lm": config.is_mm_prefix_lm,
        "raises_to": EngineArgs._get_min_mm_batched_tokens(config),
        "placeholders": placeholders,
    }


if __name__ == "__main__":
    root = Path(sys.argv[1])
    build_gemma_4(root / "gemma4")
    build_gemma_3(root / "gemma3")
    results = {name: measure(root / family, kwargs) for name, (family, kwargs) in CASES.items()}
    (root / "results.json").write_text(json.dumps(results, indent=1))
