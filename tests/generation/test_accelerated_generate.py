"""An accelerated model's `generate`, against that of `transformers`."""

import copy
import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, LaunchError
from tessera_tvm.generation import quick_loop
from tessera_tvm.generation.batch_cache import BatchCache
from tessera_tvm.generation.tracing.trial import proven_step
from tests.generation import families
from tests.marks import with_slow

IDS = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 9, 11, 12]])
HOLES = torch.tensor([[1, 0, 1, 0, 1], [1, 1, 1, 1, 1]])
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@functools.cache
def pair(name):
    model = families.whisper() if name == "whisper" else families.build(name)
    return model, tessera.accelerate(model)


def assert_same(found, expected):
    """Tokens must be equal, and scores close. Caches have different forms."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - {"cache", "encoder_attentions", "decoder_attentions"}:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for both in zip(found, expected, strict=True):
            assert_same(*both)
    else:
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def check(name, *args, **options):
    model, fast = pair(name)
    results = []
    for runner in (fast, copy.deepcopy(model)):  # dynamic rotary frequencies outlast a call
        torch.manual_seed(0)
        results.append(runner.generate(*args, **options))
    assert_same(*results)
    return results[0]


def stop_at_nine(ids, scores, **_):
    return (ids[:, 5:] == 9).any(1) | (ids.shape[1] > 11)


OPTIONS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "min_new_tokens": 6},
    "sampling": {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "num_return_sequences": 3},
    "sampled beams": {"do_sample": True, "num_beams": 2},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "eos_token_id": [5, 17]},
    "bans": {"suppress_tokens": [15, 88, 500], "begin_suppress_tokens": [18], "min_length": 9},
    "own rules": {
        "logits_processor": [lambda _, x: x.roll(1)],
        "stopping_criteria": [stop_at_nine],
    },
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "holes": {"attention_mask": HOLES},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_librarys_results(name):
    options = {"attention_mask": IDS > 0, "max_new_tokens": 14, **DETAILS, **OPTIONS[name]}
    check("llama", IDS, **options)


def test_one_token_and_a_prompt_of_several_chunks():
    check("llama", IDS[1:, :1], max_new_tokens=2, **DETAILS)
    long = torch.randint(3, 99, (2, 600), generator=torch.Generator().manual_seed(0))
    long[0, :88] = 0
    check("llama", long, attention_mask=long > 0, max_new_tokens=2, **DETAILS)


def test_drafts_guidance_and_a_generation_config():
    prompt = torch.tensor([[3, 4, 9, 3, 4, 9, 3, 4]])
    check("llama", prompt, max_new_tokens=12, prompt_lookup_num_tokens=3)
    check("llama", prompt, max_new_tokens=6, guidance_scale=1.5, negative_prompt_ids=IDS[1:])
    check("llama", prompt, generation_config=hf.GenerationConfig(max_new_tokens=5, num_beams=2))
    model, fast = pair("llama")
    expected = model.generate(prompt, max_new_tokens=12)
    for main, assistant in ((fast, families.build("qwen3")), (model, fast), (fast, fast)):
        assert main.generate(prompt, max_new_tokens=12, assistant_model=assistant).equal(expected)


def test_a_streamer_sees_each_token():
    class Streamer(list):
        put, end = list.append, lambda self: None

    streamer = Streamer()
    result = pair("llama")[1].generate(IDS[1:], max_new_tokens=5, streamer=streamer)
    assert torch.cat([x.flatten() for x in streamer]).equal(result[0])


def test_a_returned_cache_and_its_copy_continue():
    model, fast = pair("llama")
    first = fast.generate(IDS, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, IDS[1:].expand(2, -1)], 1)
    options = {"attention_mask": longer > 0, "max_new_tokens": 6}
    for cache in (copy.deepcopy(first.cache), first.cache):
        assert fast.generate(longer, cache=cache, **options).equal(
            model.generate(longer, **options)
        )


@torch.no_grad()
def test_a_loop_of_ones_own():
    model, fast = pair("llama")
    first, expected = fast(IDS[1:, :3], use_cache=True), model(IDS[1:])
    second = fast(IDS[1:, 3:], cache=first.cache)
    assert_same(torch.cat([first.logits, second.logits], 1), expected.logits)
    assert_same(second.cache.layers[1].keys, expected.cache.layers[1].keys)


def test_beams_run_their_prompt_once_and_share_its_pages():
    prompt = torch.arange(3, 67)[None]
    result = check("llama", prompt, num_beams=4, min_new_tokens=3, max_new_tokens=3, **DETAILS)
    assert result.cache._decoder.cache.pages_in_use <= 64 // 16 + 4


def test_threads_generate_at_once():
    model, fast = pair("llama")
    prompts, threads = [IDS[1:, n:] for n in range(5)] * 2, torch.get_num_threads()
    options = {"max_new_tokens": 8, "num_beams": 2}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: fast.generate(x, **options), prompts))
    assert_same(found, [model.generate(x, **options) for x in prompts])
    fast.generate(IDS, **options)
    assert torch.get_num_threads() == threads


REFUSED = {
    "padding on the right": {"attention_mask": (IDS > 0).flip(1)},
    "output_attentions": {"output_attentions": True, "return_dict_in_generate": True},
    "output_hidden_states": {"output_hidden_states": True, "return_dict_in_generate": True},
    "inputs_embeds": {"inputs_embeds": torch.ones(2, 5, 32)},
    "DynamicCache": {"cache": hf.DynamicCache()},
    "quantized cache": {"cache_implementation": "quantized"},
    "continuous batching": {"cache_implementation": "paged"},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_done_is_refused_by_name(name):
    with pytest.raises(LaunchError, match=name):
        pair("llama")[1].generate(IDS, max_new_tokens=2, **REFUSED[name])


@pytest.mark.parametrize(
    "name", with_slow(families.FAMILIES, *families.FAMILIES.keys() - {"t5"}, extended=["t5"])
)
def test_each_family_gives_the_librarys_results(name):
    ids = IDS if name in families.DECODERS else IDS.flip(1)
    lengths = {"attention_mask": ids > 0, "min_new_tokens": 18, "max_new_tokens": 20}
    for options in ({}, {"num_beams": 3}):
        check(name, ids, **lengths, **options, **DETAILS)
    check(name, IDS[1:, :1], max_new_tokens=2, **DETAILS)
    check(name, torch.arange(3, 23)[None], max_new_tokens=2, **DETAILS)


@pytest.mark.parametrize(
    "name", with_slow(families.FAMILIES, *families.FAMILIES.keys() - {"gemma2", "bloom", "bart"})
)
def test_each_familys_step_passes_its_trial_and_leaves_the_model_alone(name):
    model = families.build(name)
    before = model.config.to_dict(), model.config._attn_implementation
    assert proven_step(model, 32)[1] == 32
    assert (model.config.to_dict(), model.config._attn_implementation) == before


def test_a_model_with_other_state_is_refused():
    config = hf.MambaConfig(vocab_size=99, hidden_size=16, num_hidden_layers=1)
    with pytest.raises(ExportError, match="cannot generate with this model"):
        tessera.accelerate(hf.MambaForCausalLM(config).eval()).generate(IDS[1:], max_new_tokens=2)


def test_a_model_that_reads_the_length_of_its_cache_is_refused_only_that_far():
    settings = families.COMMON | families.DECODERS["llama4"][1]
    config = hf.Llama4TextConfig(**settings, no_rope_layers=[1, 0], floor_scale=40)
    model = families.randomized(hf.Llama4ForCausalLM(config))
    assert proven_step(model, 39)[1] == 39
    with pytest.raises(ExportError, match="length of its cache"):
        proven_step(model, 40)


@pytest.mark.slow
def test_distances_that_the_pages_would_change_are_refused():
    with pytest.raises(LaunchError, match="masked tokens between"):
        pair("mistral")[1].generate(IDS, attention_mask=HOLES, max_new_tokens=4)
    model = families.build("llama")
    model.config.sliding_window = 6
    with pytest.raises(LaunchError, match="window that its layers ignore"):
        tessera.accelerate(model).generate(IDS, min_new_tokens=4, max_new_tokens=4)
    with pytest.raises(LaunchError, match="more than the 64"):
        pair("gpt2")[1].generate(IDS, min_new_tokens=70, max_new_tokens=70)


@pytest.mark.slow
def test_padding_is_refused_where_the_librarys_cache_treats_it_otherwise():
    sizes = families.PLAIN | {"intermediate_size": 48}
    config = hf.GitConfig(vision_config=sizes, **sizes, **families.COMMON)
    model = families.randomized(hf.GitForCausalLM(config))
    fast = tessera.accelerate(model)
    assert fast.generate(IDS[1:], max_new_tokens=4).equal(model.generate(IDS[1:], max_new_tokens=4))
    with pytest.raises(LaunchError, match="padding, which changes"):
        fast.generate(IDS, max_new_tokens=4)


@pytest.mark.slow
def test_a_second_copy_finds_its_step_in_the_cache(caplog):
    tessera.accelerate(families.build("llama")).generate(IDS, max_new_tokens=1)
    with caplog.at_level(logging.INFO):
        fast = tessera.accelerate(families.build("llama"))
        assert isinstance(fast.generate(IDS, max_new_tokens=1, **DETAILS).cache, BatchCache)
    assert "cache hit" in caplog.text and "cache miss" not in caplog.text


LONG = {"return_timestamps": True, "return_segments": True, "language": "en"}
WHISPER = {
    "detected language": (100, {}),
    "beams": (100, {"language": "de", "num_beams": 3, **DETAILS}),
    "segments": (100, {"return_timestamps": True}),
    "prompt": (100, {"prompt_ids": torch.tensor([77, 8, 9])}),
    "long": (260, LONG | {"condition_on_prev_tokens": True, "max_new_tokens": 12}),
    "fallback": (
        260,
        LONG | {"temperature": (0.0, 0.5), "logprob_threshold": -2.0, "no_speech_threshold": 0.5},
    ),
    "words": (100, {"return_token_timestamps": True}),
    "words with beams": (260, LONG | {"return_token_timestamps": True, "num_beams": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHISPER)
def test_whisper(name):
    frames, options = WHISPER[name]
    features = torch.randn(2, 8, frames, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(frames) < torch.tensor([[frames], [frames - 30]])
    check("whisper", features, attention_mask=mask.long(), **options)


@pytest.mark.parametrize("seed", range(8))
def test_beam_search_chooses_as_it_would_from_the_whole_vocabulary(seed):
    class Quick(quick_loop.QuickLoop, hf.GenerationMixin):
        pass

    random = np.random.default_rng(seed)
    scores = random.normal(size=(2, 3, int(random.integers(900, 4000)))).astype(np.float32)
    if seed % 4 == 1:
        scores = scores.round(1)
    scores[:, :, : (0, 0, 500, -2)[seed % 4]] = -np.inf
    assert (quick_loop._contenders(scores, 6) is None) == bool(seed % 2)
    state = {"running_sequences": torch.arange(24).view(2, 3, 4), "cur_len": 2, "do_sample": False}
    state |= {"running_beam_indices": torch.zeros(2, 3, 3).int(), "decoder_prompt_len": 1}
    state |= {"beams_to_keep": 6, "num_beams": 3, "batch_size": 2}
    flat = torch.from_numpy(scores).flatten(1)
    results = [x()._get_top_k_continuations(flat, **state) for x in (Quick, hf.GenerationMixin)]
    torch.testing.assert_close(*results, atol=0, rtol=0)
