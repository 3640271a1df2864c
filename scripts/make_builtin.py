"""Writes the built-in corpus and trains its tokenizer, into torchtitan_packing/assets/.

The corpus is made-up harbour logs, from the small grammar below. A tiny model learns it in seconds, and
its documents run from one sentence to several rows, so packing has something to do.
"""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ASSETS = Path(__file__).resolve().parents[1] / "torchtitan_packing" / "assets"
BOS, EOS = "<|bos|>", "<|eos|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)

WORDS = {
    "boat": "barge ferry trawler schooner tug sloop cutter dinghy freighter lighter ketch steamer",
    "colour": "red green grey white black yellow blue rusty narrow heavy old small crowded battered",
    "cargo": "salt timber wool apples coal rope barley copper paper lemons bricks honey glass cheese tea "
    "nails onions slate candles pepper linen oil rice cider",
    "holder": "crates sacks barrels bales boxes baskets bundles jars",
    "place": "pier lighthouse warehouse market island estuary shipyard bridge lock sandbank breakwater quay",
    "side": "north south east west inner outer upper lower",
    "worker": "pilot cook clerk carpenter captain keeper porter engineer sailmaker inspector diver mate",
    "weather": "fog rain wind sleet sunshine thunder frost drizzle hail mist",
    "time": "dawn noon dusk midnight sunrise sunset daybreak nightfall",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "part": "anchor mast rudder engine lantern sail pump winch compass hull ladder bell",
    "mended": "mended painted cleaned replaced inspected tightened polished tested",
    "count": "two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty sixty",
}
OPENING = "On {day} the {colour} {boat} came in from the {side} {place} with {count} {holder} of {cargo}."
SENTENCES = [
    "The {worker} counted the {holder} of {cargo} twice and wrote the number in the book.",
    "At {time} there was {weather} over the {place}, so the {boat} stayed where it was.",
    "The {worker} {mended} the {part} of the {boat} before {time}.",
    "Nobody could find the {worker}, who was asleep behind the {cargo}.",
    "We carried {count} {holder} to the {side} {place} and left them under a sheet.",
    "Because of the {weather}, the price of {cargo} went up again.",
    "Is the {part} still broken? The {worker} says that it will hold until {day}.",
    "When the tide turned, the {colour} {boat} moved closer to the {place}.",
    "A letter from the {place} asked for more {cargo} by {day}.",
    "There was room for {count} more {holder}, if the large ones went in first.",
]
CLOSING = "The {boat} left at {time}, and the harbour was quiet."


def document(rng: random.Random) -> str:
    def draw() -> dict[str, str]:
        return {kind: rng.choice(words.split()) for kind, words in WORDS.items()}

    subject = {kind: word for kind, word in draw().items() if kind in ("boat", "colour", "cargo")}
    middle = rng.choices(SENTENCES, k=min(int(rng.lognormvariate(0.9, 1.0)), 60))
    return " ".join(sentence.format(**draw() | subject) for sentence in [OPENING, *middle, CLOSING])


def main() -> None:
    rng = random.Random(0)
    splits = {name: [document(rng) for _ in range(n)] for name, n in (("train", 800), ("validation", 60))}
    for folder in ("corpus", "tokenizer"):
        (ASSETS / folder).mkdir(parents=True, exist_ok=True)
    for name, texts in splits.items():
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (ASSETS / "corpus" / f"{name}.jsonl").write_text(lines)

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1024, special_tokens=[BOS, EOS], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(splits["train"], trainer)
    tokenizer.save(str(ASSETS / "tokenizer" / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "chat_template": CHAT_TEMPLATE,
    }
    (ASSETS / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    main()
