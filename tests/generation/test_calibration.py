"""Language models are calibrated on sequences of tokens, or on text that they sample."""

import numpy as np
import pytest
import torch
import transformers as hf

import tessera_tvm as tessera
from tessera_tvm.errors import OptionError
from tessera_tvm.generation.calibration import check_tokens

INT4 = {"precision": "int4-weights"}
SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


@torch.no_grad()
def tiny(kind, config):
    """Returns a model whose embeddings lie near a few directions, as trained ones do."""
    torch.manual_seed(0)
    model = kind(config(**SIZES)).eval()
    table = model.get_input_embeddings().weight
    table += torch.randn(len(table), 4) @ torch.randn(4, 64) / 10
    return model


def tokens(rows, length, seed=0):
    return torch.randint(300, (rows, length), generator=torch.Generator().manual_seed(seed))


def error_of(actual, expected):
    return float((torch.as_tensor(actual) - expected).square().mean())


def test_every_form_of_the_same_tokens_has_one_key():
    padded = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    forms = [[5, 6, 7], [], [8, 9]], (torch.tensor([x]) for x in ([5, 6, 7], [8, 9])), padded
    assert len({check_tokens(form, 1).key for form in forms}) == 1
    assert check_tokens([[5, 6], [7, 8, 9]], 1).key != check_tokens(padded, 1).key


@pytest.mark.parametrize(
    "given", ["some text", ["some text"], [1, 2], [[0.5]], [[[1, 2], [3]]], [], [[]], True, {}]
)
def test_anything_else_is_refused(given):
    with pytest.raises(OptionError, match="calibrat"):
        check_tokens(given, 1)


@pytest.mark.slow
@torch.no_grad()
def test_a_generator_is_calibrated():
    model, prompts = tiny(hf.LlamaForCausalLM, hf.LlamaConfig), tokens(8, 20, seed=1)
    errors = []
    for calibration in None, tokens(8, 100), "sample":
        generator, logits = tessera.compile_generator(model, calibration=calibration, **INT4), []
        for prompt in prompts:
            generator.rewind()
            logits.append(generator.feed(prompt))
        errors.append(error_of(np.stack(logits), model(prompts).logits[:, -1]))
    assert max(errors[1:]) < 0.5 * errors[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "calibration"),
    [
        (hf.BertModel, hf.BertConfig, tokens(8, 100)),
        (hf.LlamaForCausalLM, hf.LlamaConfig, "sample"),
    ],
)
@torch.no_grad()
def test_an_accelerated_forward_is_calibrated(kind, config, calibration):
    model, ids = tiny(kind, config), tokens(3, 20, seed=1)
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    plain, fitted = (tessera.accelerate(model, calibration=x, **INT4) for x in (None, calibration))
    errors = [error_of(x(**call)[0], model(**call)[0]) for x in (plain, fitted)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.extended
def test_accelerate_refuses_what_tokens_cannot_calibrate():
    bert = tiny(hf.BertModel, hf.BertConfig)
    t5 = hf.T5Model(hf.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)).eval()
    for model, calibration, words in [
        (bert, "sample", "needs a model that generates"),
        (bert, [[1, 300]], "no token 300"),
        (t5, [[1, 2]], "decoder-only or encoder-only"),
    ]:
        with pytest.raises(OptionError, match=words):
            tessera.accelerate(model, calibration=calibration, **INT4)
