#!/bin/sh
# A scenario's ./prober and the commands on its PATH are links to this, since TMPDIR may be mounted noexec.
# As in lib.sh, our deadlines follow the real clock.
export FAKETIME_DONT_FAKE_MONOTONIC=1
case ${0##*/} in
    prober_signal_wait | prober_drain_wait)
        if [ -n "$PROBER_SOCKET" ] && [ -e "${PROBER_SOCKET%/*}/ask_to_wait" ]; then
            exec "$PROBER_PYTHON" -I -S "${PROBER_SOCKET%/*}/ask_to_wait" "${0##*/}" "$@"
        fi
        ;;
esac
exec "$PROBER_PYTHON" -m proberlib.cli.lib "${0##*/}" "$@"
