#!/usr/bin/env bash
# source_env.sh SCENARIO ENV_FILE: sources a scenario's env, and hands the shell's state to the runner.
set -euo pipefail
# shellcheck source=proberlib/scenario/compat/lib.sh
. "$PROBER_LIB"
# shellcheck disable=SC2034  # env reads it
SCENARIO=$1
exec {_prober_lifeline}<&0 </dev/null
# shellcheck source=/dev/null
. "$2"
_prober_runner adopt
# Stay until the scenario ends, so that env's EXIT trap runs only then.
read -r -u "$_prober_lifeline" _ || true
