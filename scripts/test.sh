#!/usr/bin/env bash
# Set up if need be, then run the tests.
extras=dev
source "$(dirname "$0")/setup.sh"
exec python -m pytest "$@"
