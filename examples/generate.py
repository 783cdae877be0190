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
parser.add_argument("--temperature", type=float, help="by default, the model's own")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
generator = tessera.compile_generator(model.eval(), precision=args.precision)

if tokenizer.chat_template:  # a template has its own special tokens, so encoding must add none
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
else:
    prompt = tokenizer.encode(args.prompt)
stream = generator.generate(prompt, args.tokens, temperature=args.temperature)

tokens, shown, start = [], 0, time.perf_counter()
for token in stream:
    tokens.append(token)
    answer = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
    print(answer[shown:], end="", flush=True)
    shown = len(answer)
print(f"\n{len(tokens) / (time.perf_counter() - start):.0f} tokens a second", file=sys.stderr)
