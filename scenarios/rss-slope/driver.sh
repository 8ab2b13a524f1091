#!/usr/bin/env bash
# After a warm-up, a request must add nothing to the cycle pool and next to nothing to resident memory.
set -euo pipefail
# shellcheck source=proberlib/scenario/compat/lib.sh
. "$PROBER_LIB"
status=0

check() {
    local number=$1 description=$2 field=$3 max=$4 verdict=ok
    prober_slope_check 127.0.0.1 "$PROBER_RESOLVED_PORT" "$field" / \
        "${PROBER_SLOPE_WARMUP:-10}" "${PROBER_SLOPE_OPS:-60}" "$max" || { verdict="not ok" status=1; }
    echo "$verdict $number - $description"
}

ask() {
    ./prober -p "$PROBER_RESOLVED_PORT" -t $((5000 * 10#${PROBER_TIMEOUT_SCALE:-1})) "$1"
}

# The slope check lets any status pass, but an error page would not exercise the module.
request='send GET / HTTP/1.1\r\nHost: prober\r\nConnection: close\r\n\r\n'
printf '%s\n' 'name GET /' "$request" 'error_code_like ^[23]' >served.rule
if ! said=$(ask served.rule); then
    echo "Bail out! GET / must answer 2xx or 3xx"
    grep '^# ' <<<"$said" | head -n 1
    exit 1
fi

echo 1..3
check 1 "the cycle pool is flat" cycle_used 0

max_dirty=${PROBER_SLOPE_MAX_DIRTY:-4}
description="private dirty memory grows by at most $max_dirty kB a request"
if [[ $PROBER_SANITIZED == 1 || -n ${PROBER_VALGRIND-} ]]; then
    echo "ok 2 - $description # SKIP sanitizers and valgrind hold on to freed memory"
else
    check 2 "$description" private_dirty "$max_dirty"
fi

printf '%s\n' 'name settle' "$request" 'error_code_like ^[23]' 'quiesce timers' 'probe timers >= 0' '' \
    'name GET /' "$request" 'error_code_like ^[23]' 'quiesce timers' 'delta * <= 0' >every.rule
if said=$(ask every.rule 2>&1); then
    echo "ok 3 - one more request moves no other gauge"
else
    echo "not ok 3 - one more request moves no other gauge"
    status=1
fi
grep '^#' <<<"$said" || true
exit "$status"
