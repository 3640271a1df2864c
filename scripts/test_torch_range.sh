#!/usr/bin/env bash
# Runs the tests on the oldest torch that the project claims, and on the newest. Arguments go to pytest.
# Each has an environment of several GB, which is made once: OLDEST_ENV and NEWEST_ENV say where.
set -uo pipefail
ROOT=$(cd "$(dirname "$0")/.." && pwd)
OLDEST=$(sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' "$ROOT/pyproject.toml")
summary= status=0

test_on() {
    local environment=$1 result=passed
    VIRTUAL_ENV=$environment TORCH=$2 "$ROOT/scripts/test.sh" "${@:3}" || result=FAILED status=1
    summary+="torch $("$environment/bin/python" -c 'import importlib.metadata as m; print(m.version("torch"))'): $result"$'\n'
}

test_on "${OLDEST_ENV:-$ROOT/.venv-oldest}" "torch==$OLDEST.*" "$@"
test_on "${NEWEST_ENV:-$ROOT/.venv-newest}" torch "$@"
printf %s "$summary"
exit $status
