#!/usr/bin/env bash
# Set up if need be, then run lgoc.train with the given overrides.
extras=gym
source "$(dirname "$0")/setup.sh"
exec python -m lgoc.train "$@"
