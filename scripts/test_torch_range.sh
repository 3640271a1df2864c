#!/usr/bin/env bash
# Runs the tests in four environments. Arguments go to pytest.
#
#   oldest   the lowest version of every requirement that pyproject.toml allows
#   newest   the newest version of every requirement
#   titan04  torch 2.15 and torchtitan 0.4, for the tests of its trainer
#   titan05  torch 2.16 and torchtitan 0.5, likewise
#
# Each takes several GB, in the folder ENVS (by default .venv-range). ONLY names the ones to run.
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/.." && pwd)
ENVS=${ENVS:-$ROOT/.venv-range}
cd "$ROOT"
summary= status=0

for name in ${ONLY:-oldest newest titan04 titan05}; do
    export VIRTUAL_ENV=$ENVS/$name
    python=$VIRTUAL_ENV/bin/python
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$VIRTUAL_ENV"
    "$python" -m pip install --quiet uv  # pip cannot choose the lowest versions
    install=("$python" -m uv pip install --quiet --upgrade --editable)
    case $name in
        oldest) "${install[@]}" ".[dev,wandb]" --resolution lowest-direct ;;
        newest) "${install[@]}" ".[dev,wandb]" ;;
        titan04) "${install[@]}" . "torch==2.15.*" "torchtitan==0.4.*" hypothesis pytest ;;
        titan05) "${install[@]}" . "torch==2.16.*" "torchtitan==0.5.*" hypothesis pytest ;;
        *) echo "error: ONLY names '$name'; choose among oldest, newest, titan04 and titan05." >&2; exit 1 ;;
    esac
    case $name in
        titan*) tests=("$python" -m pytest tests/titan/test_flat_loader.py) ;;
        *) tests=(scripts/test.sh) ;;
    esac
    result=passed
    "${tests[@]}" "$@" || result=FAILED status=1
    summary+="$name, torch $("$python" -c 'import importlib.metadata as m; print(m.version("torch"))'): $result"$'\n'
done
printf %s "$summary"
exit $status
