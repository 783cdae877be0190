"""`accelerate` on pipelines and sentence models, with published weights."""

import itertools
import random

import numpy as np
import pytest
import torch
import transformers as hf

import tessera_tvm as tessera

TEXTS = ["Yes.", "A compiler turns a model into native code. " * 9, "Où est la gare ?", ""]


@pytest.mark.extended
def test_groups_are_the_cheapest_cut():
    from tessera_tvm.integrations.huggingface import sentences

    def cost(cuts):
        pairs = itertools.pairwise((0, *cuts))
        return sum((end - start) * lengths[end - 1] + sentences._CALL_COST for start, end in pairs)

    for seed in range(20):
        lengths = sorted(random.Random(seed).choices(range(1, 100), k=8))
        cuts = (x for n in range(8) for x in itertools.combinations(range(1, 8), n))
        found = cost([group.stop for group in sentences.groups(lengths)])
        assert found == min(cost((*x, 8)) for x in cuts)


@pytest.mark.slow
def test_a_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = tessera.accelerate(model)
    for options in {}, {"batch_size": 1}, {"prompt": "query: "}, {"truncate_dim": 64}:
        found, expected = (x.encode(TEXTS, **options) for x in (fast, model))
        np.testing.assert_allclose(found, expected, atol=1e-4)
    fast.max_seq_length = model.max_seq_length = 16
    np.testing.assert_allclose(fast.encode(TEXTS[1]), model.encode(TEXTS[1]), atol=1e-4)
    found, expected = (x.encode(TEXTS, output_value="token_embeddings") for x in (fast, model))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    fast, pairs = tessera.accelerate(model), [("What is a compiler?", x) for x in TEXTS]
    np.testing.assert_allclose(fast.predict(pairs), model.predict(pairs), atol=1e-4)
    assert fast.rank(pairs[0][0], TEXTS)[0]["corpus_id"] == 1


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for both in zip(found, expected, strict=True):
            assert_same(*both)
    elif isinstance(expected, float | np.floating):
        assert found == pytest.approx(expected, abs=1e-4)
    else:
        assert found == expected


def tones(seconds):
    time = np.arange(16_000 * seconds, dtype=np.float32) / 16_000
    return np.sin(900 * time * (2 + np.sin(3 * time))) * np.sin(5 * time) ** 2 / 4


PIPELINES = {
    "text-classification": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        lambda x: [x(TEXTS, batch_size=3, top_k=None), x("Good")],
    ),
    "token-classification": (
        "dslim/bert-base-NER",
        lambda x: x("Ada Lovelace lived in London.", aggregation_strategy="simple"),
    ),
    "text-generation": (
        "distilbert/distilgpt2",
        lambda x: x(TEXTS[:3], max_new_tokens=9, num_return_sequences=2, do_sample=True),
    ),
    "automatic-speech-recognition": (
        "openai/whisper-tiny",
        lambda x: x(tones(3), return_timestamps=True, generate_kwargs={"max_new_tokens": 12}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", PIPELINES)
def test_a_pipeline(task):
    name, use = PIPELINES[task]
    pipeline, results = hf.pipeline(task, name, dtype=torch.float32, device="cpu"), []
    for runner in tessera.accelerate(pipeline), pipeline:
        torch.manual_seed(0)
        results.append(use(runner))
    assert_same(*results)
