# Sourced by run.sh and test.sh: creates .venv, and reinstalls whenever pyproject.toml has changed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
if ! cmp -s pyproject.toml ".venv/installed-$extras"; then
    pip install --quiet torch==2.13.0  # the release that the figures in the docs were measured with
    pip install --quiet --editable ".[$extras]"
    cp pyproject.toml ".venv/installed-$extras"
fi
