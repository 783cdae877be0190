"""Answer a prompt with a compiled language model.

python examples/generate.py "Why is the sky blue?" --precision int8-weights
"""

import argparse
import sys
import time

import torch
import transformers

import tessera_tvm as tessera

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("prompt")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--precision", choices=["bf16", "int8-weights", "int4-weights"])
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--temperature", type=float, default=0.0)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
generator = tessera.compile_generator(model.eval(), precision=args.precision)

text = args.prompt
if tokenizer.chat_template:
    chat = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
stream = generator.generate(
    tokenizer.encode(text), args.tokens, stop=tokenizer.eos_token_id, temperature=args.temperature
)

tokens, shown, start = [], 0, time.perf_counter()
for token in stream:
    tokens.append(token)
    answer = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
    print(answer[shown:], end="", flush=True)
    shown = len(answer)
print(f"\n{len(tokens) / (time.perf_counter() - start):.0f} tokens a second", file=sys.stderr)
