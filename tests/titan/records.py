import json
import random

from torchtitan_packing import HuggingFaceTokenizer


def write_records(file, count, seed):
    """Of very unequal numbers of targets, and with the EOS id inside them."""
    draw, eos = random.Random(seed), HuggingFaceTokenizer("builtin").eos_id
    records = []
    for _ in range(count):
        ids = [draw.choice([eos, *range(10, 20)]) for _ in range(draw.randint(3, 24))]
        hidden = draw.choice([0, len(ids) - 1])
        records.append({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]})
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
