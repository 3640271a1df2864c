"""Writes the recipes' sample data to outputs/data/, with no download: python scripts/make_sample_data.py

`code` and `prose` are the functions and docstrings of this Python's standard library. The sums and the chats
are made up from patterns.
"""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path("outputs/data")
HELD_OUT = 100
BOATS = ["barge", "ferry", "trawler", "schooner", "tug", "sloop", "cutter", "steamer"]
QUESTIONS = ["Where can I moor my {}?", "I arrive by {} tonight. Where do I go?", "Is there room for a {}?"]
TASK = f"""\
task: sums
dataset_path: json
dataset_kwargs: {{data_files: {{test: {FOLDER}/tasks/sums.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc}}]
"""


def functions() -> Iterator[tuple[str, str | None]]:
    """Each one's code and, apart from it, its docstring."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                docstring = ast.get_docstring(node)
                node.body = node.body[1:] if docstring else node.body
                yield ast.unparse(node), docstring


def sums(rng: random.Random) -> str:
    pairs = [(rng.randrange(5), rng.randrange(5)) for _ in range(rng.randint(2, 20))]
    return "\n".join(f"{a} + {b} = {a + b}" for a, b in pairs)


def chat(rng: random.Random) -> list[dict[str, str]]:
    berth = rng.randrange(len(BOATS))
    answer = f"Harbour office here. Your {BOATS[berth]} goes to berth {berth + 1}. Over."
    question = rng.choice(QUESTIONS).format(BOATS[berth])
    crew = rng.randint(2, 99)  # Chats must differ, since validation.fraction keeps duplicates on one side.
    return [
        {"role": "user", "content": f"We are {crew} aboard. {question}"},
        {"role": "assistant", "content": answer},
    ]


def write(name: str, records: list[dict[str, Any]]) -> None:
    file = FOLDER / f"{name}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{file}: {len(records):,} records")


def main() -> None:
    rng = random.Random(0)
    code, prose = zip(*functions())
    for name, texts in {"code": code, "prose": prose, "sums": [sums(rng) for _ in range(2000)]}.items():
        records = [{"text": text} for text in dict.fromkeys(texts) if text]
        rng.shuffle(records)
        write(name, records[HELD_OUT:])
        write(f"held_out/{name}", records[:HELD_OUT])
    write("chats", [{"messages": chat(rng)} for _ in range(200)])
    write("held_out/chats", [{"messages": chat(rng)} for _ in range(4)])
    choices = [str(n) for n in range(9)]
    asked = [(a, b) for a in range(5) for b in range(5)]
    write("tasks/sums", [{"question": f"{a} + {b} =", "choices": choices, "answer": a + b} for a, b in asked])
    (FOLDER / "tasks" / "sums.yaml").write_text(TASK)


if __name__ == "__main__":
    main()
