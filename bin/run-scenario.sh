#!/usr/bin/env bash
# The shell harness's command line for one scenario. The exit status is the driver's own.
set -euo pipefail
if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: run-scenario.sh DIR [FLAVOR] [VERSION] [flags of \`proberlib run\`]"
    [[ ${1-} == -h || ${1-} == --help ]] && exit 0 || exit 2
fi
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=ci/old-command-line.sh
. "$here/../ci/old-command-line.sh"
old_command_line "${@:2}"
exec "$here/proberlib" run --driver-status "${run_flags[@]}" -- "$1"
