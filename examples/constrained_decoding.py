"""Makes distilgpt2 write JSON. xgrammar computes each step's mask, and op-builder's kernel applies it.

It needs `pip install transformers xgrammar`, and downloads the model from huggingface.co.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer

from op_builder import ops

MODEL = "distilbert/distilgpt2"
PROMPT = "The capital of France, as JSON:"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "pattern": "^[A-Z][a-z]{2,11}$"}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
}


@torch.no_grad()
def generate(model: Any, prompt: list[int], grammar: Any, apply_mask: Callable[..., None]) -> list[int]:
    """Greedy decoding, until the grammar is complete."""
    matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
    bitmask = xgrammar.allocate_token_bitmask(1, model.config.vocab_size)
    tokens: list[int] = []
    while not matcher.is_terminated():
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[:, -1]
        matcher.fill_next_token_bitmask(bitmask)
        apply_mask(logits, bitmask.to(logits.device))
        tokens.append(int(logits.argmax()))
        matcher.accept_token(tokens[-1])
    return tokens


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    grammar = compiler.compile_json_schema(json.dumps(SCHEMA), any_whitespace=False)
    ours, theirs = (
        generate(model, tokenizer.encode(PROMPT), grammar, apply_mask)
        for apply_mask in (ops.apply_token_bitmask_inplace, xgrammar.apply_token_bitmask_inplace)
    )
    print(tokenizer.decode(ours))
    print(f"the same {len(ours)} tokens as with xgrammar's kernel" if ours == theirs else f"xgrammar's gave {theirs}")


if __name__ == "__main__":
    main()
