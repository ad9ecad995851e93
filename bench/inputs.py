"""Models and prompts. Long texts come from Python's own documentation, which every installation has."""

import itertools
import os
import re
import secrets
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.vocabulary import load_tokenizer

BUILD = Path(__file__).parent.parent / "build" / "bench"
GGUF_TYPES = {4: "Q4_0", 8: "Q8_0", 16: "BF16"}
SUBJECTS = ["the history of glass", "how bees find food", "life in a fishing village", "why bridges stand"]
SUBJECTS += ["the water cycle", "learning to cook", "the first railways", "how sleep helps memory"]
CODE = '''def load_orders(path, minimum=0):
    """Read orders from a CSV file and keep those worth at least the minimum."""
    orders = []
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            total = float(row["price"]) * int(row["quantity"])
            if total >= minimum:
                orders.append({"id": row["id"], "customer": row["customer"], "total": total})
    return orders


def totals_by_customer(orders):
    """Add up what each customer spent, largest first."""
    spent = collections.defaultdict(float)
    for order in orders:
        spent[order["customer"]] += order["total"]
    return sorted(spent.items(), key=lambda pair: pair[1], reverse=True)
'''


@cache
def checkpoint(size):
    return find_checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct", download=True)


def mlx_model(size, bits):
    """Quantized by mlx-lm's converter, in groups of 64: as many bits per weight as Q4_0 and Q8_0."""
    source, folder = checkpoint(size).files["config.json"].parent, BUILD / f"{size}-{bits}"
    if bits != 16 and not folder.exists():
        from mlx_lm.convert import convert

        convert(str(source), str(folder), quantize=True, q_bits=bits)
    return source if bits == 16 else folder


def gguf(size, bits):
    path = Path(os.environ.get("GGUF_DIR", ".")).absolute() / f"SmolLM2-{size}-Instruct-{GGUF_TYPES[bits]}.gguf"
    return path if path.exists() else None


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def essay(turn):
    return chat(f"Write a long essay about {SUBJECTS[turn % len(SUBJECTS)]}.")


def edit(turn):
    """Each turn's code has other names, so that an earlier reply cannot simply be recalled."""
    noun, person = [("order", "customer"), ("sale", "vendor"), ("ticket", "guest"), ("loan", "member")][turn % 4]
    code = CODE.replace("order", noun).replace("customer", person)
    return chat(f"Rename `minimum` to `threshold` and give the whole code back.\n```python\n{code}```") + "```python\n"


@cache
def prose_tokens():
    tokenizer = load_tokenizer(checkpoint("135M"))
    paragraphs = itertools.chain.from_iterable(topics[name].split("\n\n") for name in sorted(topics))
    text = "\n\n".join(dict.fromkeys(" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z].{50}", p)))
    return tokenizer, tokenizer.encode(text)


def document(count, turn=0):
    """About `count` tokens that no prefix cache has seen."""
    tokenizer, tokens = prose_tokens()
    return f"{secrets.token_hex(4)}\n{tokenizer.decode(tokens[turn * 700 :][: count - 8])}"
