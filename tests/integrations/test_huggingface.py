"""`accelerate` on models of `transformers`. Generation has its own tests."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import tessera_tvm as tessera
from tessera_tvm import errors
from tessera_tvm.integrations.huggingface.modules import engine_of
from tests.generation import families
from tests.marks import with_slow

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def bert(kind=hf.BertForSequenceClassification):
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=99, num_hidden_layers=1, max_position_embeddings=40, **SIZES)
    return families.randomized(kind(config))


def batch(rows, length):
    ids = torch.randint(3, 99, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < (length - torch.arange(rows)).clamp(min=1)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def assert_same(fast, model, **call):
    found, expected = fast(**call), model(**call)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def programs(fast):
    return sum(map(len, engine_of(fast)._compiled.programs.values()))


@pytest.fixture(scope="module")
def pair():
    return (model := bert()), tessera.accelerate(model)


def test_one_compile_serves_every_size_and_thread(pair):
    model, fast = pair
    assert isinstance(fast, type(model)) and fast.config.to_dict() == model.config.to_dict()
    sizes = [(1, 1), (3, 9), (1, 40), (7, 2), (2, 1), (5, 17)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda x: assert_same(fast, model, **batch(*x)), sizes))
    assert programs(fast) == 1

    with pytest.raises(errors.LaunchError, match=r"input_ids\[1, 41\]"):
        fast(**batch(1, 41))
    with pytest.raises(errors.TesseraError) as raised:
        fast(**batch(1, 3) | {"input_ids": torch.tensor([[1, 99, 2]])})
    assert raised.value.code == "E_ILLEGAL_ADDRESS"
    with pytest.raises(errors.LaunchError, match="return_tensors"):
        fast(input_ids=torch.ones(1, 3).long().numpy())


CHANGES = {
    "train": lambda x: x.train(),
    "load": lambda x: x.load_state_dict(bert().state_dict()),
    "load a part": lambda x: x.classifier.load_state_dict(bert().classifier.state_dict()),
    "write": lambda x: x.classifier.weight.mul_(2),
    "write through data": lambda x: x.classifier.weight.data[0].zero_(),
    "write through the state": lambda x: x.state_dict()["classifier.bias"].copy_(torch.ones(2)),
    "initialize": lambda x: torch.nn.init.zeros_(x.classifier.bias),
    "replace data": lambda x: setattr(x.classifier.bias, "data", torch.ones(2)),
    "replace a layer": lambda x: setattr(x, "classifier", torch.nn.Linear(32, 2)),
    "unfreeze": lambda x: x.requires_grad_(),
    "cast": lambda x: x.half(),
    "hook": lambda x: x.classifier.register_forward_hook(print),
    "resize": lambda x: x.resize_token_embeddings(120),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_weights_is_refused(pair, name):
    model, fast = pair
    with pytest.raises(errors.RuntimeError, match="weights are fixed"):
        CHANGES[name](fast)
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.extended
def test_the_copy_owns_its_weights_and_follows_its_config(caplog, tmp_path):
    model = bert()
    fast, call = tessera.accelerate(model).eval().to("cpu"), batch(2, 5)
    model.classifier.bias.data += 1
    assert_same(fast, bert(), **call)
    with caplog.at_level(logging.INFO):
        for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
            assert_same(twin, bert(), **batch(1, 8))
    assert "cache hit" in caplog.text and "cache miss" not in caplog.text
    fast.save_pretrained(tmp_path)
    assert_same(fast, type(model).from_pretrained(tmp_path), **call)

    fast.config.output_hidden_states = True
    assert len(fast(**call).hidden_states) == 2 and model(**call).hidden_states is None
    with pytest.raises(errors.RuntimeError, match="compute gradients"):
        fast(**call, labels=torch.tensor([0, 1])).loss.backward()


def hooked():
    (model := bert()).classifier.register_forward_hook(print)
    return model


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: "bert-base-uncased", {}, "load the model first"),
        (lambda: torch.nn.Linear(2, 2), {}, "tessera.compile"),
        (lambda: bert().train(), {}, "training mode"),
        (lambda: bert().to("meta"), {}, "holds data"),
        (hooked, {}, "forward hook"),
        (bert, {"precison": "bf16"}, "precison"),
        (bert, {"precision": "bf16", "keep_float32": ["clasifier"]}, "nearest are: classifier"),
    ],
)
def test_what_cannot_be_accelerated_is_refused_at_once(make, options, words):
    with pytest.raises(errors.TesseraError, match=words):
        tessera.accelerate(make(), **options)


@pytest.mark.slow
def test_a_submodule_runs_compiled_with_the_models_options():
    model, options = bert(), {"precision": "int8-weights", "keep_float32": ["bert"]}
    fast = tessera.accelerate(model, **options)
    assert_same(fast.bert, model.bert, **batch(2, 5))
    assert_same(fast.bert.embeddings, model.bert.embeddings, input_ids=batch(2, 5)["input_ids"])
    error = (fast(**batch(2, 5)).logits - model(**batch(2, 5)).logits).abs().max()
    assert 1e-4 < error < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kept"), [("llama", ["model", "lm_head"]), ("bart", ["model", "lm_head"])]
)
def test_generation_keeps_the_named_layers(name, kept):
    def logits(runner):
        details = {"return_dict_in_generate": True, "output_logits": True}
        return runner.generate(batch(1, 6)["input_ids"], max_new_tokens=1, **details).logits[0]

    model = families.build(name)
    whole, part = (
        (
            logits(tessera.accelerate(model, precision="int4-weights", keep_float32=x))
            - logits(model)
        )
        .abs()
        .max()
        for x in (kept, kept[1:])
    )
    assert whole < 1e-2 < part  # the cache is in float16 either way


def vit():
    config = hf.ViTConfig(num_hidden_layers=1, image_size=16, patch_size=4, **SIZES)
    return hf.ViTForImageClassification(config), lambda n: {
        "pixel_values": torch.randn(n, 3, 16, 16)
    }


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ResNetModel(config), lambda n: {"pixel_values": torch.randn(n, 3, 30 + 9 * n, 41)}


def t5():
    return (
        families.build("t5"),
        lambda n: (
            batch(n, 2 * n - 1)
            | {
                "labels": batch(n, n + 1)["input_ids"],
                "use_cache": False,
            }
        ),
    )


def multiple_choice():
    def call(n):
        return {name: x.view(n, 3, -1) for name, x in batch(3 * n, n + 4).items()}

    return bert(hf.BertForMultipleChoice), call


KINDS = [vit, resnet, t5, multiple_choice]


@pytest.mark.parametrize("kind", with_slow(KINDS, *KINDS[1:], extended=KINDS[:1]))
@torch.no_grad()
def test_other_kinds_of_input(kind):
    torch.manual_seed(0)
    model, call = kind()
    fast = tessera.accelerate(model.eval())
    for size in (2, 1, 3):
        assert_same(fast, model, **call(size))
    assert programs(fast) == 1
