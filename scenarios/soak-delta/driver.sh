#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=proberlib/scenario/compat/lib.sh
. "$PROBER_LIB"

# The origin is taken after a first request, which may set up what the module keeps.
prober_stimulus_get 127.0.0.1 "$PROBER_RESOLVED_PORT" /
./prober -p "$PROBER_RESOLVED_PORT" -t $((5000 * 10#${PROBER_TIMEOUT_SCALE:-1})) "$PROBER_SCENARIO/soak.rule"
