#!/bin/sh
# Runs a command that needs an NVIDIA GPU. Without the GPU or the command, the status is 77: a skip.
#
# usage: with-gpu.sh BUILD_FOLDER COMMAND...
probe=$("$1/bin/decoded-conformance" --backend cuda backend/copy_and_zero 2>&1) || {
    status=$?
    echo "$probe"
    exit "$status"
}
shift
if ! command -v "$1" >/dev/null; then
    echo "skipped: $1 is not on the PATH"
    exit 77
fi
exec "$@"
