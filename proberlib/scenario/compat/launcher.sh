#!/bin/sh
# A scenario's ./prober and the commands on its PATH are links to this, since TMPDIR may be mounted noexec.
# As in lib.sh, our deadlines follow the real clock.
export FAKETIME_DONT_FAKE_MONOTONIC=1

# Fails if no runner reads the FIFO. Descriptor 5 reads it for a moment, or opening it would then wait for ever.
ask_runner() (
    exec 2>/dev/null 5<>"$1"
    exec >"$1"
    exec 5<&-
    echo $$
)

# Returns only if the wait is left to the command. wait_service.py is the other end.
have_runner_wait() {
    [ -p "$1" ] && command -p mkfifo "$1.$$" 2>/dev/null || return 0
    # shellcheck disable=SC2094
    {
        ask_runner "$1" || return 0
        # Descriptor 4 keeps the FIFO open until the runner has it. From then on, the FIFO ends if the runner dies.
        read -r _ <&3
        exec 4>&-
        read -r _prober_outcome _prober_message <&3 || _prober_message='the runner hung up'
    } 4<>"$1.$$" 3<"$1.$$"
    case $_prober_outcome in
        done) exit 0 ;;
        declined) return 0 ;;
    esac
    printf '%s: %b\n' "${0##*/}" "$_prober_message" >&2
    exit 1
}

case ${0##*/} in
    prober_signal_wait | prober_drain_wait)
        if [ -n "${PROBER_SOCKET-}" ]; then
            have_runner_wait "${PROBER_SOCKET%/*}/waits"
        fi
        ;;
esac
exec "$PROBER_PYTHON" -m proberlib.cli.lib "${0##*/}" "$@"
