#!/bin/sh
# A scenario's ./prober and the commands on its PATH are links to this, since TMPDIR may be mounted noexec.
# As in lib.sh, our deadlines follow the real clock.
export FAKETIME_DONT_FAKE_MONOTONIC=1

# Returns only if the runner leaves the wait to the command. wait_service.py is the other end.
have_runner_wait() {
    _prober_waits=${PROBER_SOCKET%/*}/waits
    [ -n "$PROBER_SOCKET" ] && [ -p "$_prober_waits" ] && command -p mkfifo "$_prober_waits.$$" 2>/dev/null || return 0
    {
        echo $$ >"$_prober_waits"
        read -r _prober_outcome _prober_message <&3
    } 3<>"$_prober_waits.$$"
    case $_prober_outcome in
        done) exit 0 ;;
        failed)
            printf '%s: %b\n' "${0##*/}" "$_prober_message" >&2
            exit 1
            ;;
    esac
}

case ${0##*/} in
    prober_signal_wait | prober_drain_wait) have_runner_wait ;;
esac
exec "$PROBER_PYTHON" -m proberlib.cli.lib "${0##*/}" "$@"
