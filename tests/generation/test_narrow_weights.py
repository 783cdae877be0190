"""A step stores its float32 weights in 16 bits only if that changes none of them."""

import numpy as np
import pytest
import torch
import transformers as hf

import tessera_tvm as tessera
from tests.marks import with_slow

SIZES = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    "stored", with_slow([torch.bfloat16, torch.float16], torch.float16, extended=[torch.bfloat16])
)
@torch.no_grad()
def test_exact_weights_take_half_the_room_and_give_the_same_logits(stored):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SIZES, num_attention_heads=2, tie_word_embeddings=True)
    model = hf.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        weight.copy_(weight.to(stored))
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[-1, -1] = 1 + 2**-20  # too many digits for either dtype
    mlp.down_proj.weight[5, 7] = 2**-30 * (1 + 2**-9)  # too small for float16

    narrow = tessera.compile_generator(model, 64)
    wide = tessera.compile_generator(model, 64, disabled_passes=["narrow_weights"])
    saved = wide.model._artifact.weights.nbytes - narrow.model._artifact.weights.nbytes
    exact = sum(x.numel() for x in model.parameters()) - 2 * mlp.up_proj.weight.numel()
    assert saved == pytest.approx(2 * exact, rel=0.02)
    for tokens in range(40), [999], [5, 6, 7]:
        np.testing.assert_array_equal(narrow.feed(list(tokens)), wide.feed(list(tokens)))
