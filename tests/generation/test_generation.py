import copy
import pickle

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


@pytest.mark.parametrize("name", with_slow(CONFIGS, "mistral", "gpt2"))
def test_any_cut_of_a_sequence_gives_the_models_logits(name):
    model = build(CONFIGS[name]())
    generator, expected = tessera.compile_generator(model, 96), logits_of(model, TOKENS)
    for end in (1, 2, 4, 9, 70, 71, 73, 90):
        logits = generator.feed(TOKENS[generator.position : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=2e-5 * np.abs(expected).max())
    assert "join" in generator.model.inspect("schedule")  # so the cache is read in place


def test_generating_saving_and_failing(tmp_path):
    model = build(CONFIGS["llama"]())
    tessera.compile_generator(model, 16).save(tmp_path / "lm.tessera")
    generator, sequence = tessera.Generator(tessera.load(tmp_path / "lm.tessera")), [5, 6, 7]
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


def test_a_model_with_other_memory_is_refused():
    model = build(CONFIGS["llama"]())
    before = model.config._attn_implementation
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y.cumsum(1))
    with pytest.raises(ExportError, match="remembers more"):
        tessera.compile_generator(model)
    assert model.config._attn_implementation == before
    with pytest.raises(ExportError, match="Linear"):
        tessera.compile_generator(torch.nn.Linear(2, 2))
