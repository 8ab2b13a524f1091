#!/usr/bin/env bash
# The shell harness's command line for rule files with no scenario folder. The exit status is the rule runner's own.
set -euo pipefail
if [[ ${1-} == -h || ${1-} == --help ]]; then
    cat <<'HELP'
usage: run.sh [FLAVOR] [VERSION] [flags of `proberlib run`]

Boots PROBER_CONF (conf/prober.conf), runs the rule files that the glob PROBER_RULES
matches (rules/*.rule), applies the log gates and prints TAP. With no source build,
it boots the system's nginx.
HELP
    exit 0
fi
here=$(dirname "$(readlink -f "$0")")
exec "$here/run-scenario.sh" "$here/rules" "$@"
