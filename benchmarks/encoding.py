"""Compare an accelerated SentenceTransformer with the same model on ONNX Runtime.

    python -m benchmarks.encoding

Both sides run the library's own `encode`, so they tokenize, sort and batch alike.
"""

from __future__ import annotations

import argparse
import random
import re
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import tessera_tvm
from benchmarks.common import markdown_table, progress, seconds_in_turns
from tessera_tvm.base.config import usable_cores

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def sentences(count: int) -> list[str]:
    """Draws passages of one to three sentences from Python's reference manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    prose = [x for x in re.split(r"(?<=\.) ", text) if re.fullmatch(r"[A-Z][\w ,()'’-]+\.", x)]  # noqa: RUF001
    rng = random.Random(0)
    return [" ".join(rng.sample(prose, rng.choice((1, 1, 2, 3)))) for _ in range(count)]


def on_onnx_runtime(threads: int) -> SentenceTransformer:
    """Returns the model with a session in place of its transformer, as `backend="onnx"` has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    names = [x.name for x in session.get_inputs()]

    def forward(**features: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = session.run(None, {name: features[name].numpy() for name in names})[0]
        return {"last_hidden_state": torch.from_numpy(hidden)}

    model = SentenceTransformer(MODEL, device="cpu")
    model.transformers_model.forward = forward
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # it only pools, and its idle threads would spin on the cores
    ours = tessera_tvm.accelerate(SentenceTransformer(MODEL, device="cpu"), threads=args.threads)
    theirs, rows = on_onnx_runtime(args.threads), []
    for count in args.counts:
        progress(count, "sentences")
        texts = sentences(count)
        np.testing.assert_allclose(ours.encode(texts), theirs.encode(texts), atol=1e-4)
        lengths = ours.preprocess(texts)["attention_mask"].sum(1).tolist()
        calls = [partial(model.encode, texts) for model in (ours, theirs)]
        fast, slow = seconds_in_turns(calls, args.turns, duration=0.5, pause=0.1)
        times = f"{1e3 * fast:.1f}", f"{1e3 * slow:.1f}", f"{slow / fast:.2f}"
        rows.append([str(count), f"{min(lengths)} to {max(lengths)}", *times])
    header = ["Sentences", "Tokens", "Tessera, ms", "ONNX Runtime, ms", "Speedup"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
