import json

import numpy as np
import pytest
import torch
import transformers as hf

from tessera_tvm.errors import ArtifactError, NumericsError, OptionError
from tessera_tvm.generation.sampling import Sampler, Sampling, candidates


def test_the_distribution_is_that_of_transformers():
    random = np.random.default_rng(0)
    for _ in range(200):
        size = int(random.choice([7, 300, 3000]))
        logits = random.normal(size=size).astype(np.float32) * random.choice([0.3, 4])
        history = random.integers(4, size=random.integers(1, 9)).tolist()
        settings = Sampling(
            temperature=random.uniform(0.3, 2),
            top_k=random.choice([0, 1, 5, 5000]),
            top_p=random.choice([1, 0, random.random()]),
            min_p=random.choice([0, 0.2]),
            repetition_penalty=random.choice([1, 0.6, 1.8]),
            no_repeat_ngram_size=random.integers(4),
            suppress_tokens=(5,),
        )
        steps = [hf.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))]
        if ngram := int(settings.no_repeat_ngram_size):
            steps.append(hf.NoRepeatNGramLogitsProcessor(ngram))
        steps += [
            hf.SuppressTokensLogitsProcessor([5]),
            hf.TemperatureLogitsWarper(settings.temperature),
            hf.TopKLogitsWarper(int(settings.top_k) or size),
            hf.TopPLogitsWarper(settings.top_p),
            hf.MinPLogitsWarper(settings.min_p),
        ]
        theirs = hf.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None])
        tokens, weights = candidates(Sampler(settings, history, 0).scores(logits), settings)
        ours = np.zeros(size)
        ours[tokens] = weights / weights.sum()
        np.testing.assert_allclose(ours, theirs[0].softmax(0), atol=1e-5)


def test_draws_follow_the_distribution():
    sampler = Sampler(Sampling(temperature=0.5, top_k=2), [0], 0)
    for _ in range(2000):
        sampler.choose(np.log([1.0, 4, 2]))
    np.testing.assert_allclose(np.bincount(sampler.new_tokens) / 2000, [0, 0.8, 0.2], atol=0.03)


def test_presence_and_frequency_count_only_new_tokens():
    settings = Sampling(presence_penalty=0.5, frequency_penalty=2, stop=(3,), min_new_tokens=4)
    sampler, zeros = Sampler(settings, [0, 0], None), np.zeros(4, np.float32)
    for token in (1, 2, 2):
        sampler.choose(np.eye(4)[token])
    assert sampler.scores(zeros).tolist() == [0, -2.5, -4.5, -np.inf]
    sampler.choose(np.eye(4)[0])
    assert sampler.scores(zeros).tolist() == [-2.5, -2.5, -4.5, 0] and not zeros.any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_token_is_chosen_from_logits_that_are_not_finite(value):
    with pytest.raises(NumericsError, match="position 2"):
        Sampler(Sampling(), [0, 1], None).scores(np.array([0, value, 1]))


def test_bad_settings_are_refused_by_name():
    wrong = {"top_k": 1.5, "top_p": 1.1, "min_p": -1, "temperature": np.nan, "stop": "</s>"}
    wrong |= {"repetition_penalty": 0, "frequency_penalty": "1", "suppress_tokens": [-1], "topk": 1}
    for name, value in wrong.items():
        with pytest.raises(OptionError, match=name):
            Sampling().updated(**{name: value})


def test_stored_settings():
    settings = Sampling().updated(stop=np.array([4, 2]), top_k=np.int64(3), temperature=0.5)
    assert Sampling.from_stored(json.loads(json.dumps(settings.stored()))) == settings
    assert Sampling.from_stored({"version": 1, "sampling": {"stop": [2]}}) == Sampling(stop=(2,))
    with pytest.raises(ArtifactError, match="version 2"):
        Sampling.from_stored({"version": 2})
