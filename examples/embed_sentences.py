"""Rank sentences by how close their meaning is to a query's.

python examples/embed_sentences.py "How do I bake bread?" "Knead the dough." "The train is late."
"""

import argparse

import torch
import transformers

import tessera_tvm as tessera

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("query")
parser.add_argument("sentences", nargs="+")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--verify", action="store_true", help="compare with PyTorch")
args = parser.parse_args()


class Embedder(torch.nn.Module):
    """Averages a sentence's token vectors, and normalizes the result to unit length."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        vectors = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((vectors * mask.unsqueeze(-1)).sum(1))


tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
embedder = Embedder(transformers.AutoModel.from_pretrained(args.model, dtype=torch.float32)).eval()
longest = min(tokenizer.model_max_length, embedder.encoder.config.max_position_embeddings)


def tokenize(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


# One compile serves every batch size and every length.
axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=longest)}
model = tessera.compile(
    embedder, tokenize(["An example.", "Another."]), dynamic_shapes=(axes, axes)
)


def embed(texts):
    inputs = tokenize(texts)
    vectors = model(*inputs)
    if args.verify:
        with torch.no_grad():
            torch.testing.assert_close(vectors, embedder(*inputs))
    return vectors


batches = [args.sentences[start : start + 32] for start in range(0, len(args.sentences), 32)]
scores = torch.cat([embed(batch) for batch in batches]) @ embed([args.query])[0]
for index in scores.argsort(descending=True):
    print(f"{scores[index]:6.3f}  {args.sentences[index]}")
