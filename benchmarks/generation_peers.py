"""Sets up the runners of `benchmarks.generation`, which all make the same number of tokens."""

from __future__ import annotations

import json
import subprocess
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

import tessera_tvm as tessera
from tessera_tvm.base.config import usable_cores

Turn = Callable[[], float]  # runs the workload once, and returns the seconds that it took

_PRECISIONS = {"float32": None, "int8": "int8-weights", "int4": "int4-weights"}
_CONTEXT = 4096
_WHISPER_PROMPT = "startoftranscript", "en", "transcribe", "notimestamps"


@cache
def pretrained(name: str) -> Any:
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32).eval()


@dataclass(frozen=True)
class Workload:
    name: str  # of the model
    weights: str  # a key of `_PRECISIONS`
    prompt_tokens: int  # 0 for 30 seconds of audio
    new_tokens: int
    sequences: int = 1
    beams: int = 1

    @property
    def is_decoder_only(self) -> bool:
        return not pretrained(self.name).config.is_encoder_decoder

    def prompts(self) -> torch.Tensor:
        random, config = torch.Generator().manual_seed(0), pretrained(self.name).config
        if not self.prompt_tokens:
            shape = self.sequences, config.num_mel_bins, 2 * config.max_source_positions
            return 0.5 * torch.randn(shape, generator=random)
        return torch.randint(1000, 20000, (self.sequences, self.prompt_tokens), generator=random)

    def generate_with(self, model: Any) -> torch.Tensor:
        settings: dict[str, object] = {"num_beams": self.beams, "do_sample": False}
        settings |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), self.new_tokens)
        if not self.prompt_tokens:
            settings["language"] = "en"
        return model.generate(self.prompts(), **settings)


def _timing(call: Callable[[], object]) -> Turn:
    return partial(timeit.timeit, call, number=1)


@cache
def _generator(name: str, weights: str) -> tessera.Generator:
    return tessera.compile_generator(pretrained(name), _CONTEXT, precision=_PRECISIONS[weights])


def with_tessera(work: Workload) -> Turn:
    """Uses a `Generator` for one sequence of a decoder-only model, and otherwise `accelerate`."""
    if work.is_decoder_only and work.sequences == work.beams == 1:
        generator = _generator(work.name, work.weights)

        def run() -> list[list[int]]:
            count = work.new_tokens
            stream = generator.generate(work.prompts(), count, min_new_tokens=count, temperature=0)
            return [list(stream)]
    else:
        model = tessera.accelerate(pretrained(work.name), precision=_PRECISIONS[work.weights])

        def run() -> list[list[int]]:
            return work.generate_with(model)[:, -work.new_tokens :].tolist()

    if work.weights == "float32":
        expected = work.generate_with(pretrained(work.name))[:, -work.new_tokens :]
        assert run() == expected.tolist(), "the tokens differ from those of transformers"
    return _timing(run)


def with_eager(work: Workload) -> Turn | None:
    if work.weights != "float32":
        return None
    return _timing(partial(work.generate_with, pretrained(work.name)))


def with_ctranslate2(work: Workload, scratch: Path) -> Turn | None:
    import ctranslate2

    if work.weights == "int4":
        return None
    if not (folder := scratch / Path(work.name).name).exists():
        converter = ctranslate2.converters.TransformersConverter(work.name)
        converter.convert(str(folder), quantization="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.name)
    load = {"model_path": str(folder), "compute_type": work.weights}
    load, count = load | {"intra_threads": usable_cores()}, work.new_tokens
    if not work.prompt_tokens:
        audio = work.prompts().numpy()
        run = partial(
            ctranslate2.models.Whisper(**load).generate,
            prompts=[[f"<|{word}|>" for word in _WHISPER_PROMPT]] * work.sequences,
            max_length=2 * count,  # it generates at most half as many
            suppress_tokens=[tokenizer.eos_token_id],
            beam_size=work.beams,
        )
        return _timing(lambda: run(ctranslate2.StorageView.from_array(audio)))
    texts = list(map(tokenizer.convert_ids_to_tokens, work.prompts().tolist()))
    if work.is_decoder_only:
        run = partial(ctranslate2.Generator(**load).generate_batch, include_prompt_in_result=False)
        return _timing(lambda: run(texts, beam_size=work.beams, min_length=count, max_length=count))
    run = partial(ctranslate2.Translator(**load).translate_batch, beam_size=work.beams)
    return _timing(lambda: run(texts, min_decoding_length=count, max_decoding_length=count))


def _write_gguf(model: Any, path: Path) -> None:
    """Writes a Llama model only for timing: it has no tokenizer, and its heads are not permuted."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }
    for key, size in sizes.items():
        file.add_uint32(f"llama.{key}", size)
    file.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    file.add_string("tokenizer.ggml.model", "none")
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        file.add_tensor(f"{renamed[name.removesuffix('.weight')]}.weight", tensor.numpy(force=True))
    for part in ("header", "kv_data", "tensors"):
        getattr(file, f"write_{part}_to_file")()
    file.close()


def with_llama_cpp(work: Workload, scratch: Path, programs: Path | None) -> Turn | None:
    """Takes the time that llama.cpp's own benchmark reports, which includes no sampling."""
    if programs is None or pretrained(work.name).config.model_type != "llama" or work.beams > 1:
        return None

    def run(program: str, *arguments: object) -> str:
        command = [str(x) for x in (programs / program, *arguments)]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    exact, path = (scratch / f"{Path(work.name).name}-{x}.gguf" for x in ("float32", work.weights))
    if not exact.exists():
        _write_gguf(pretrained(work.name), exact)
    if not path.exists():
        run("llama-quantize", exact, path, {"int8": "Q8_0", "int4": "Q4_0"}[work.weights])
    sizes = "-npp", work.prompt_tokens, "-ntg", work.new_tokens, "-npl", work.sequences
    settings = "-m", path, "-c", _CONTEXT, "-t", usable_cores(), "--output-format", "jsonl"

    def turn() -> float:
        output = run("llama-batched-bench", *settings, *sizes)
        return json.JSONDecoder().raw_decode(output, output.index('{"n_kv_max"'))[0]["t"]

    return turn
