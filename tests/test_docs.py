"""Checks the manual's links, and runs the examples of the README and of every guide in docs/recipes/.

A page's shell and Python blocks run in order, in one shell, in a temporary copy of configs/ and scripts/.
Python blocks with no shell block between them are one program. An HTML comment above a block changes that:

    <!-- needs: GPU -->         The block is skipped. Name whatever it needs, such as a bucket or Slurm.
    <!-- file: job.toml -->     The block is saved under that name, as the reader is told to do.

To keep the examples small, step numbers are divided by 50, validation scores one batch, the sample data is
shorter, every hub model is a tiny Llama, and `pip` and `uv` do nothing.
"""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import transformers
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/recipes/*.md"))]
CONFIGS = sorted(ROOT.glob("configs/**/*.toml"))

MOST_WORDS = 20_000
# The heading from which a script writes the page.
GENERATED_FROM = {"config.md": "# Config reference", "models.md": "## Every type"}

STEP_DIVISOR = 50
# As in `steps = 300`, `keep_steps = [200]`, `--step 200`, `step-200` and `--average 100,200`.
STEP_NUMBERS = re.compile(r"((?:steps?|interval|freq|average)(?: = \[?|[ =-]))(\d[\d_]*(?:(?:, ?| )\d+)*)")
REMOTE_URL = re.compile(r"^[^#\n]*\b(?!file:)\w+://", re.MULTILINE)
HUB_NAME = re.compile(r"(?<![\w./$-])(?!outputs/|configs/|scripts/|docs/)[\w-]+/[\w.-]+(?![\w./-])")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMANDS = {
    "python": """case " $* " in
        *" -m pip "*) exit;;
        *" -m torchtitan_packing"[.\\ ]"train "* | *" -m torchtitan_packing evaluate "*)
            set -- "$@" --validation.steps 1 --validation.local_batch_size 2;;
        *" scripts/own_loop.py "*) set -- "$@" --training.dataset builtin_validation --training.seq_len 64;;
    esac
    [ "$1" != -u ] || shift
    exec $PRELOADED_PYTHON "$@" """,
    "python3": 'exec python "$@"',
    "torchrun": 'exec python -m torch.distributed.run "$@"',
    "torchtitan-packing": 'exec python -m torchtitan_packing "$@"',
    "pip": "",
    "uv": "",
    "activate": "",
}


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    tokens = parse(page)
    titles = [title for start, title in zip(tokens, tokens[1:]) if start.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def leads_somewhere(link, page):
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    return bool(url.scheme) or target.exists() and (not url.fragment or url.fragment in anchors(target))


def broken_links(page):
    parts = [part for token in parse(page) for part in token.children or []]
    links = [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]
    return [link for link in links if not leads_somewhere(link, page)]


def test_every_link_leads_somewhere():
    assert {str(page): links for page in PAGES if (links := broken_links(page))} == {}


def test_every_page_that_the_code_names_exists():
    files = [*CONFIGS, *ROOT.glob("scripts/**/*.py"), *ROOT.glob("torchtitan_packing/**/*.py")]
    links = {link for file in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert links and [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def prose(page):
    """The page without its tables, if a script writes those."""
    text = page.read_text()
    if page.name not in GENERATED_FROM:
        return text
    written, heading, generated = text.partition(GENERATED_FROM[page.name])
    return written + heading + re.sub(r"^\|.*", "", generated, flags=re.MULTILINE)


def test_the_manual_stays_short():
    words = {page: len(prose(page).split()) for page in PAGES if page.name != "CHANGELOG.md"}
    assert sum(words.values()) < MOST_WORDS, words


def test_a_broken_link_would_be_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a.b` key\n[1](#the-ab-key) [2](page.md#the-key) ![3](gone.png) [4](page.md)")
    assert broken_links(page) == ["page.md#the-key", "gone.png"]


def with_fewer_steps(text):
    def divided(numbers):
        return re.sub(r"[\d_]+", lambda number: str(math.ceil(int(number[0]) / STEP_DIVISOR)), numbers)

    return STEP_NUMBERS.sub(lambda found: found[1] + divided(found[2]), text)


def script_of(page):
    """One shell script that does what the page tells its reader to do."""
    script, python, tokens = [], "", parse(page)

    def end_program():
        nonlocal python
        if python:
            script.append(f"printf %s {shlex.quote(python)} > example.py\npython example.py\n")
        python = ""

    for above, block in zip([None, *tokens], tokens):
        comment = above.content if above and above.type == "html_block" else ""
        if block.type != "fence" or re.match(r"<!-- needs: \S", comment):
            continue
        if file := re.match(r"<!-- file: (\S+) -->", comment):
            script.append(f"printf %s {shlex.quote(with_fewer_steps(block.content))} > {file[1]}\n")
        elif block.info in ("python", "py"):
            python += block.content
        elif block.info in ("sh", "bash", "shell"):
            end_program()
            script.append(with_fewer_steps(block.content))
    end_program()
    return "".join(script)


def save_tiny_model(folder):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(ROOT / "torchtitan_packing/assets/tokenizer/tokenizer.json"),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes, **ids)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """A download cache that holds the tiny model under every `owner/name` in the examples and configs."""
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    save_tiny_model(cache / "tiny/snapshots" / commit)
    (cache / "tiny/refs").mkdir()
    (cache / "tiny/refs/main").write_text(commit)
    texts = [*map(script_of, GUIDES), *map(Path.read_text, CONFIGS)]
    for name in set(HUB_NAME.findall("\n".join(texts))):
        (cache / f"models--{name.replace('/', '--')}").symlink_to("tiny")
    return cache


@pytest.fixture(scope="module")
def environment(tmp_path_factory, hub_cache):
    """The variables of a virtual environment whose commands fork a preloaded Python, and stay offline."""
    venv = tmp_path_factory.mktemp("venv")
    (venv / "bin").mkdir()
    for name, body in COMMANDS.items():
        (venv / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (venv / "bin" / name).chmod(0o755)
    variables = os.environ | {
        "VIRTUAL_ENV": str(venv),
        "PATH": f"{venv}/bin:{os.defpath}",
        "PYTHON_EXEC": f"{venv}/bin/python",  # torchrun starts its ranks with this
        "PRELOADED_PYTHON": f"{sys.executable} -IS {ROOT}/tests/preloaded.py {venv}/socket",
        "HF_HUB_CACHE": str(hub_cache),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.preloaded", "--serve", venv / "socket"]
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, process_group=0
    ) as server:
        server.stdout.readline()
        yield variables
        os.killpg(server.pid, signal.SIGKILL)


def follow(page, clone, environment):
    """Runs the page's examples in `clone`, and returns the shell's exit status and its output."""
    script = script_of(page)
    assert not REMOTE_URL.search(script), "A block with a remote URL must have <!-- needs: … --> above it."
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    sampler = clone / "scripts/make_sample_data.py"  # It reads all of the standard library.
    sampler.write_text(sampler.read_text().replace('"*.py"', '"s*.py"'))
    (clone / ".venv").symlink_to(environment["VIRTUAL_ENV"])
    for config in CONFIGS:
        if not REMOTE_URL.search(config.read_text()):
            copy = clone / config.relative_to(ROOT)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(with_fewer_steps(config.read_text()))
    command = ["bash", "-evo", "pipefail", "-c", script]
    with (clone / "log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        status = subprocess.call(command, cwd=clone, env=environment, timeout=300, **streams)
    return status, (clone / "log").read_text()


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, environment):
    status, output = follow(page, tmp_path, environment)
    assert status == 0, output[-6000:]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("```sh\nNGPU=1 scripts/run_train.sh --training.stepz 3\ntrue\n```", "stepz"),
        ("```python\nx = 1\n```\n```python\nassert x == 2, f'x is {x}'\n```", "x is 1"),
    ],
    ids=["shell", "Python"],
)
def test_a_broken_example_would_be_found(tmp_path, environment, block, message):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- needs: GPU -->\n```sh\nexit 7\n```\n"
        f"<!-- file: job.toml -->\n```toml\nsteps = 150\n```\n```sh\ngrep -qw 3 job.toml\n```\n{block}"
    )
    status, output = follow(page, tmp_path, environment)
    assert status == 1 and message in output.splitlines()[-1], output
