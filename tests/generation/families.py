"""Tiny models with random weights, one for each way in which architectures differ."""

import copy

import torch
import transformers as hf

COMMON = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
PLAIN = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": 1}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "max_position_embeddings": 64}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
T5 |= {"num_heads": 4, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
LATENT |= {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 16}

# By name, the model type and its config.
DECODERS = {
    "llama": ("llama", LLAMA),
    "dynamic-ntk": ("llama", LLAMA | {"rope_parameters": DYNAMIC, "max_position_embeddings": 12}),
    "longrope": (
        "phi3",
        LLAMA
        | {"rope_parameters": LONGROPE, "max_position_embeddings": 48}
        | {"original_max_position_embeddings": 12},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 5}),
    "mixtral": ("mixtral", LLAMA | EXPERTS),
    "qwen3": ("qwen3", LLAMA),
    "gemma2": ("gemma2", LLAMA | {"sliding_window": 5, "attn_logit_softcapping": 0.3}),
    "gemma3": ("gemma3_text", LLAMA | {"sliding_window": 5, "sliding_window_pattern": 2}),
    "gpt-oss": ("gpt_oss", LLAMA | EXPERTS | {"sliding_window": 5}),
    "llama4": (
        "llama4_text",
        LLAMA | EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 6},
    ),
    "deepseek": (
        "deepseek_v3",
        PLAIN | LATENT | {"intermediate_size": 48, "num_key_value_heads": 4},
    ),
    "cohere": ("cohere", LLAMA),
    "gpt2": ("gpt2", PLAIN | {"n_positions": 64, "scale_attn_by_inverse_layer_idx": True}),
    "gpt-neo": (
        "gpt_neo",
        PLAIN | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    ),
    "gpt-neox": ("gpt_neox", PLAIN | {"intermediate_size": 48}),
    "gptj": ("gptj", PLAIN | {"rotary_dim": 4}),
    "bigcode": ("gpt_bigcode", PLAIN),
    "opt": ("opt", PLAIN | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "xglm": ("xglm", PLAIN | {"ffn_dim": 48}),
    "bloom": ("bloom", PLAIN),
    "mpt": ("mpt", PLAIN),
    "falcon": ("falcon", PLAIN),
    "falcon-alibi": ("falcon", PLAIN | {"alibi": True, "multi_query": False}),
    "bart-decoder": ("bart", BART),
}
ENCODER_DECODERS = {
    "t5": ("t5", T5),
    "umt5": ("umt5", T5),
    "bart": ("bart", BART),
    "marian": ("marian", BART | {"decoder_start_token_id": 0, "decoder_vocab_size": 99}),
    "pegasus": ("pegasus", BART),
    "m2m100": ("m2m_100", BART),
    "mvp": ("mvp", BART),
    "bert2gpt2": (
        "encoder-decoder",
        {
            "encoder": COMMON | PLAIN | {"model_type": "bert", "intermediate_size": 48},
            "decoder": COMMON | PLAIN | {"model_type": "gpt2", "add_cross_attention": True},
            "decoder_start_token_id": 1,
        },
    ),
}
FAMILIES = DECODERS | ENCODER_DECODERS


def randomized(model):
    """Makes the weights large enough for positions and attention to decide the tokens."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.25 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def build(name):
    kind, settings = FAMILIES[name]
    loader = hf.AutoModelForCausalLM if name in DECODERS else hf.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    return randomized(
        loader.from_config(hf.AutoConfig.for_model(kind, **copy.deepcopy(COMMON | settings)))
    )


def whisper():
    """Its windows have 100 frames. Tokens from 70 on are special, and from 80 on timestamps."""
    sizes = {name: x for name, x in BART.items() if name != "max_position_embeddings"}
    sizes |= {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 48}
    tokens = {"pad_token_id": 70, "bos_token_id": 70, "eos_token_id": 70}
    tokens |= {"decoder_start_token_id": 71, "begin_suppress_tokens": [5, 70]}
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=131, **sizes | tokens))
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=24,
        suppress_tokens=[1, 2, *range(71, 79)],
        is_multilingual=True,
        lang_to_id={"<|en|>": 72, "<|de|>": 73, "<|fr|>": 74},
        task_to_id={"transcribe": 75, "translate": 76},
        prev_sot_token_id=77,
        no_timestamps_token_id=79,
        max_initial_timestamp_index=5,
        alignment_heads=[[0, 1], [1, 2], [1, 3]],
    )
    return randomized(model)
