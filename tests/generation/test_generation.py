import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, LaunchError, TesseraError
from tests.marks import with_slow

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, sliding_window=9),  # which it ignores
    "mistral": lambda: transformers.MistralConfig(**SIZES, sliding_window=9),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2),
}
TOKENS = np.random.default_rng(0).integers(99, size=90)


def build(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor(tokens)[None]).logits[0].numpy()


@pytest.mark.parametrize("name", with_slow(CONFIGS, "mistral", "gpt2", extended=["llama"]))
def test_any_cut_of_a_sequence_gives_the_models_logits(name):
    model = build(CONFIGS[name]())
    generator, expected = tessera.compile_generator(model, 96), logits_of(model, TOKENS)
    for end in (1, 2, 4, 9, 70, 71, 73, 90):
        logits = generator.feed(TOKENS[generator.position : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=2e-5 * np.abs(expected).max())
    assert "paged_attention" in generator.model.inspect("schedule")  # the cache is read in place
    assert str(generator.model.inspect("graph")).count("matmul(") <= 2 * 5 + 2  # one for Q, K and V


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model without an end token, and the path of its saved generator."""
    model, path = build(transformers.LlamaConfig(**SIZES)), tmp_path_factory.mktemp("lm") / "lm"
    model.generation_config.eos_token_id = None
    tessera.compile_generator(model, 16).save(path)
    return model, path


def test_generating_saving_and_failing(llama):
    model, path = llama
    generator, sequence = tessera.Generator(tessera.load(path)), [5, 6, 7]
    while len(sequence) < 16:
        sequence.append(int(logits_of(model, sequence)[-1].argmax()))
    assert list(generator.generate(torch.tensor([[5, 6, 7]]))) == sequence[3:]
    assert list(generator.generate([5, 6, 7], stop={sequence[3]})) == sequence[3:4]
    hot = [list(generator.generate([5], 9, temperature=9, seed=seed)) for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]

    generator.rewind()
    generator.feed([5, 6])
    copies = copy.copy(generator), pickle.loads(pickle.dumps(generator))
    generator.rewind()
    generator.feed([9, 9, 9])
    assert [other.feed([7]).argmax() for other in copies] == [sequence[3]] * 2

    earlier, _ = generator.generate([5, 6]), generator.generate([7, 8])
    with pytest.raises(LaunchError, match="another sequence"):
        list(earlier)
    with pytest.raises(TesseraError, match="token ids"):
        generator.generate([5], stop="</s>")

    generator.rewind(2)
    for wrong, kind in (
        ([1] * 15, LaunchError),
        ([], LaunchError),
        ([0.5], LaunchError),
        ([1, 99], TesseraError),
    ):
        with pytest.raises(kind):
            generator.feed(wrong)
    assert generator.position == 2


def test_sequences_that_join_and_leave_get_the_tokens_that_they_get_alone(llama):
    generator, random = tessera.Generator(tessera.load(llama[1])), np.random.default_rng(0)
    requests, streamed = {}, {}
    for number in range(60):
        if random.random() < 0.6:
            prompt, count = random.integers(99, size=random.integers(1, 12)), number % 9
            settings = {"seed": number, "temperature": number % 2, "stop": range(number % 20)}
            requests[generator.add(prompt, count, **settings)] = prompt, count, settings
        if generator.running and random.random() < 0.1:
            generator.running[0].cancel()
        with pytest.raises(LaunchError, match="no token 99"):
            generator.add([3, 99])
        for completion, token in generator.step().items():
            streamed.setdefault(completion, []).append(token)
    twin = pickle.loads(pickle.dumps(generator))
    assert twin.running
    while generator.running:
        made = generator.step()
        assert list(made.values()) == list(twin.step().values())
        for completion, token in made.items():
            streamed.setdefault(completion, []).append(token)

    assert generator.step() == {} and generator._decoder.cache.pages_in_use == 0
    assert {x.finish_reason for x in requests} == {"stop", "length", "cancelled"}
    for completion, (prompt, count, settings) in requests.items():
        alone = list(generator.generate(prompt, count, **settings))
        if completion.finish_reason == "cancelled":
            alone = alone[: len(completion.tokens)]
        assert completion.tokens == streamed.get(completion, []) == alone


def test_a_sequence_that_fails_leaves_the_others_as_they_were(llama):
    generator = tessera.Generator(tessera.load(llama[1]))
    good = generator.add([5, 6], 6, temperature=2, seed=0)
    generator.step()
    bad = generator.add([7], suppress_tokens=range(99))
    with pytest.raises(TesseraError, match="no token can be chosen"):
        generator.step()
    assert bad.finish_reason == "error" and len(good.tokens) == 1
    while generator.running:
        generator.step()
    assert good.tokens == list(generator.generate([5, 6], 6, temperature=2, seed=0))


@pytest.mark.extended
def test_a_saved_generator_has_its_models_defaults_and_needs_no_pytorch(llama, tmp_path):
    model, prompt = copy.deepcopy(llama[0]), torch.tensor([[3, 4, 9]])
    config = model.generation_config
    config.repetition_penalty, config.no_repeat_ngram_size = 1.7, 2
    whole = model.generate(prompt, max_new_tokens=9)[0, 3:].tolist()
    config.eos_token_id = [98, whole[4]]
    expected = model.generate(prompt, max_new_tokens=9)[0, 3:].tolist()
    config.do_sample, config.temperature, config.top_p = True, 0.7, 0.9
    generator = tessera.compile_generator(model, 16)
    settings = generator.sampling
    assert (settings.temperature, settings.top_k, settings.top_p) == (0.7, 50, 0.9)
    assert list(generator.generate(prompt, 9, temperature=0, stop=())) == whole != expected

    generator.save(tmp_path / "lm.tessera")
    script = f"""
import sys, tessera_tvm as tessera
generator = tessera.Generator(tessera.load(sys.argv[1]))
assert list(generator.generate([3, 4, 9], 9, top_k=1)) == {expected}
assert list(generator.generate([3], 9, seed=1)) == {list(generator.generate([3], 9, seed=1))}
assert not {{"torch", "tvm", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "lm.tessera"], check=True)


def test_a_generator_with_a_contiguous_cache_still_runs():
    """Release 1045fc8 wrote the file, without its IR and locations. The tokens are eager's."""
    generator = tessera.Generator(
        tessera.load(Path(__file__).with_name("contiguous-cache.tessera"))
    )
    first, second = [5, 0, 18, 14, 9, 0, 10, 10], [19, 7, 14, 6, 19, 19, 19, 19]
    assert list(generator.generate([5, 6, 7], 8)) == first and generator.max_length == 16
    generator.rewind(3)
    assert copy.copy(generator).feed(first[:2]).argmax() == first[2]
    completions = generator.add([5, 6, 7], 8), generator.add([9], 8)
    while generator.running:
        generator.step()
    assert [x.tokens for x in completions] == [first, second]


def test_a_model_with_other_memory_is_refused():
    model = build(CONFIGS["llama"]())
    before = model.config._attn_implementation
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y.cumsum(1))
    with pytest.raises(ExportError, match="remembers more"):
        tessera.compile_generator(model)
    assert model.config._attn_implementation == before
    with pytest.raises(ExportError, match="Linear"):
        tessera.compile_generator(torch.nn.Linear(2, 2))
