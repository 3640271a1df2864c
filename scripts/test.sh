#!/usr/bin/env bash
# Runs the tests, and makes the environment first if it is missing. Arguments go to pytest.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/env.sh"
cd "$ROOT"
# The peer that some tests compare with. Its own requirements would replace torch, so they are named here.
has_modules torchtitan || python -m pip install --quiet --no-deps torchtitan==0.2.2 triton einops pillow
# This reads Mistral's tekken.json. Its own requirements would hold NumPy back.
has_modules mistral_common || python -m pip install --quiet jsonschema "pydantic-extra-types[pycountry]" tiktoken
has_modules mistral_common || python -m pip install --quiet --no-deps "mistral-common>=1.13"
# There is a worker for each core. A process with more threads would spend its time waiting for them.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
