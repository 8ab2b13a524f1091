#!/usr/bin/env bash
# test-scenarios.sh with every server under memcheck.
set -euo pipefail
if [[ ${1-} != -h && ${1-} != --help ]] && ! command -v valgrind >/dev/null; then
    echo "1..0 # SKIP valgrind is not installed"
    [[ " $* " == *" --no-skips "* ]] && exit 1 || exit 0
fi
exec "$(dirname "$(readlink -f "$0")")/test-scenarios.sh" "$@" --valgrind
