#!/usr/bin/env bash
# The image's install steps: install.sh dependencies, then install.sh package. It needs uv on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

: "${TRAINER_ENV:=/opt/nvfp4}" "${ENGINE_PYTHON:=$(command -v python3)}" "${WITH_TRANSFORMER_ENGINE:=false}"
trainer=$TRAINER_ENV/bin/python

# Never with dependencies: that would put back the NCCL and the cuBLAS that torch asks for.
install() { uv --no-config pip install --no-deps --python "$@"; }

dependencies() {
    # SGLang pins its own torch, so the trainer gets an environment of its own.
    uv --no-config venv --python "${TRAINER_PYTHON:-3.12}" "$TRAINER_ENV"
    install "$trainer" -r requirements.lock
    if [ "$WITH_TRANSFORMER_ENGINE" = true ]; then
        install "$trainer" -r requirements-te.lock ninja wheel
        install "$trainer" --no-build-isolation \
            "$(sed -n 's/^transformer-engine==/transformer-engine-torch==/p' requirements-te.lock)"
    fi
}

package() {
    install "$trainer" .
    # SGLang finds the serving plugin through the package's entry point, and needs little else of ours.
    install "$ENGINE_PYTHON" --break-system-packages --constraint requirements.lock . lazy-loader simpleeval
    "$trainer" -P docker/check_trainer.py "$WITH_TRANSFORMER_ENGINE"
    "$ENGINE_PYTHON" -P docker/check_engine.py
}

case "${1:-}:$WITH_TRANSFORMER_ENGINE" in
    dependencies:true | dependencies:false | package:true | package:false) "$1" ;;
    *) echo "usage: WITH_TRANSFORMER_ENGINE=true|false $0 dependencies|package" >&2; exit 2 ;;
esac
