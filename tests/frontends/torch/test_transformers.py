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


@pytest.mark.extended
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


def test_a_cache_is_filled_and_then_grows_in_place():
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    ours, theirs = (
        transformers.DynamicCache(config=config),
        transformers.DynamicCache(config=config),
    )
    prefill = tessera.compile(model, {"input_ids": IDS, "past_key_values": ours})
    prefill(input_ids=IDS, past_key_values=ours)
    model(input_ids=IDS, past_key_values=theirs)
    past = [{2: Dim.DYNAMIC}]
    shapes = {"input_ids": {1: Dim.DYNAMIC}, "past_key_values": [past, past]}
    step = tessera.compile(
        model, {"input_ids": IDS, "past_key_values": ours}, dynamic_shapes=shapes
    )
    for ids in (IDS[:, :1], IDS[:, 1:], IDS[:, 2:3]):
        actual = step(input_ids=ids, past_key_values=ours)
        torch.testing.assert_close(
            actual.logits, model(input_ids=ids, past_key_values=theirs).logits
        )
        for (got,) in (actual.past_key_values.layers, ours.layers):
            (wanted,) = theirs.layers
            torch.testing.assert_close((got.keys, got.values), (wanted.keys, wanted.values))
    assert "cond" not in step.inspect("graph")
    sliding = transformers.cache_utils.DynamicSlidingWindowLayer(4)
    sliding.update(wanted.keys, wanted.values)
    ours.layers[0] = sliding
    with pytest.raises(tessera.errors.LaunchError, match="SlidingWindow"):
        step(input_ids=IDS, past_key_values=ours)


@pytest.mark.extended
def test_a_mixture_of_experts_with_a_sliding_window():
    options = {"num_key_value_heads": 1, "num_local_experts": 3, "sliding_window": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options)).eval()
    actual, expected = tessera.compile(model, (IDS,))(IDS), model(IDS)
    torch.testing.assert_close(actual.logits, expected.logits)
    (layer,) = expected.past_key_values.layers
    torch.testing.assert_close(actual.past_key_values, ((layer.keys, layer.values),))


@pytest.mark.parametrize("kind", [transformers.BatchEncoding, transformers.BatchFeature])
def test_a_tokenizers_result_is_keyword_arguments(kind):
    batch = kind({"input_ids": IDS})
    compiled = tessera.compile(lambda input_ids: input_ids * 2, batch)
    assert compiled(batch).equal(IDS * 2) and compiled(**batch).equal(IDS * 2)


def test_a_tokenizers_result_is_one_argument():
    def model(batch):
        return transformers.BatchEncoding({"kept": batch.input_ids * batch["attention_mask"]})

    def batch(ids):
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids > 1})

    sizes = dict.fromkeys(batch(IDS), {1: Dim("length")})  # noqa: RUF024
    compiled = tessera.compile(model, (batch(IDS),), dynamic_shapes={"batch": sizes})
    assert compiled(batch(IDS[:, :3])).kept.tolist() == [[3, 0, 4]]
