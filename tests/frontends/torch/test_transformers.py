"""Hugging Face models: keyword inputs, output classes and caches."""

import pytest
import torch
import transformers
from torch.export import Dim

import tessera_tvm as tessera

SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
IDS = torch.tensor([[3, 1, 4, 1, 5]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_output_class_survives_saving(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    inputs = {"input_ids": IDS, "output_hidden_states": True}
    shapes = {"input_ids": {0: Dim("batch"), 1: Dim("length", max=512)}}
    tessera.compile(model, inputs, dynamic_shapes=shapes).save(tmp_path / "bert.tessera")
    loaded = tessera.load(tmp_path / "bert.tessera")
    inputs["input_ids"] = IDS.repeat(3, 2)
    actual, expected = loaded(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(dict(actual), dict(expected))
    with pytest.raises(tessera.errors.RuntimeError, match="index 33") as caught:
        loaded(input_ids=IDS + 30, output_hidden_states=True)
    assert caught.value.location.module == "embeddings.word_embeddings"


def test_a_cache_goes_in_and_comes_out():
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        inputs = {"input_ids": IDS[:, :1], "past_key_values": model(IDS).past_key_values}
    actual, expected = tessera.compile(model, inputs)(**inputs), model(**inputs)
    torch.testing.assert_close(actual.logits, expected.logits)
    (got,), (wanted,) = actual.past_key_values.layers, expected.past_key_values.layers
    torch.testing.assert_close((got.keys, got.values), (wanted.keys, wanted.values))


def test_a_mixture_of_experts_with_a_sliding_window():
    options = {"num_key_value_heads": 1, "num_local_experts": 3, "sliding_window": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options)).eval()
    actual, expected = tessera.compile(model, (IDS,))(IDS), model(IDS)
    torch.testing.assert_close(actual.logits, expected.logits)
    (layer,) = expected.past_key_values.layers
    torch.testing.assert_close(actual.past_key_values, ((layer.keys, layer.values),))
