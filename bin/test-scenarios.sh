#!/usr/bin/env bash
# The shell harness's command line for a batch: the folders that PROBER_SCENARIOS matches, PROBER_SCENARIO_JOBS at a time.
set -euo pipefail
if [[ ${1-} == -h || ${1-} == --help ]]; then
    echo "usage: {test,valgrind}-scenarios.sh [FLAVOR] [VERSION] [flags of \`proberlib run\`, such as --no-skips --allow-skip NAME]"
    exit 0
fi
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=ci/old-command-line.sh
. "$here/../ci/old-command-line.sh"
old_command_line "$@"

pattern=${PROBER_SCENARIOS:-./scenarios/*/}
folders=()
# First as one pattern, whose path may hold blanks; then as a list of patterns.
for IFS in '' $' \t\n'; do
    for match in $pattern; do
        if [[ -d $match ]]; then folders+=("$match"); fi
    done
    [[ ${#folders[@]} -eq 0 ]] || break
done
if [[ ${#folders[@]} -eq 0 ]]; then
    echo "Bail out! no scenario folder matches $pattern"
    exit 1
fi
# Each scenario gets a port of its own, and a shard makes even one folder a batch.
unset PROBER_PORT
exec "$here/proberlib" run --jobs "${PROBER_SCENARIO_JOBS:-$(nproc)}" --shard "${PROBER_SHARD:-1/1}" \
    "${run_flags[@]}" -- "${folders[@]}"
