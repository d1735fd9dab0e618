#!/usr/bin/env bash
# wheel.sh BUILD_FOLDER OUTPUT_FOLDER: a wheel of what is already built, so nothing compiles again.
# auditwheel adds the system's libraries that it needs, and names the oldest glibc that can run it.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cp "$root"/{CMakeLists.txt,pyproject.toml} "$stage"
tar -C "$root/client/python" --exclude=__pycache__ -c decoded | tar -C "$stage" -x
cmake --install "$1" --strip --component runtime --prefix "$stage/decoded/native" >/dev/null
"$root/.venv/bin/uv" build --quiet --wheel --no-build-isolation --python "$root/.venv/bin/python" \
    -C wheel.cmake=false -C wheel.platlib=true -C wheel.packages=decoded -o "$stage/raw" "$stage"
PATH=$root/.venv/bin:$PATH auditwheel repair --exclude 'libamdhip64.so*' --wheel-dir "$2" \
    "$stage"/raw/*.whl
