# Sourced by the other scripts. Puts a Python that has the project on PATH, and installs it if need be.
# It is the active virtual environment, or else .venv in the checkout. EXTRAS names the extras to install.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
ENVIRONMENT=${VIRTUAL_ENV:-$ROOT/.venv}
[ -x "$ENVIRONMENT/bin/python" ] || "${PYTHON:-python3}" -m venv "$ENVIRONMENT"
export VIRTUAL_ENV=$ENVIRONMENT PATH=$ENVIRONMENT/bin:$PATH PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}

has_modules() {
    python -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@"
}

NEEDED=(torch torchdata datasets tokenizers fastokens filelock jinja2 pydantic requests rich safetensors tensorboard tomli tqdm)
[ -z "${EXTRAS:-}" ] || NEEDED+=(accelerate flask hypothesis matplotlib moto mypy peft pytest ruff s3fs transformers trl tyro xdist)
if ! has_modules "${NEEDED[@]}"; then
    echo "Installing torchtitan_packing into $ENVIRONMENT" >&2
    has_modules torch || python -m pip install --quiet "${TORCH:-torch==2.13.0}"
    if [ -n "${EXTRAS:-}" ]; then
        # s3fs pins botocore, and moto needs the boto3 of that version. pip alone searches minutes for the pair.
        python -m pip install --quiet --editable "$ROOT[s3]"
        python -m pip install --quiet "boto3==$(python -c 'import botocore; print(botocore.__version__)')"
    fi
    python -m pip install --quiet --editable "$ROOT${EXTRAS:+[$EXTRAS]}"
fi
