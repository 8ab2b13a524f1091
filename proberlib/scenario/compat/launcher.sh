#!/bin/sh
# A scenario's ./prober and the commands on its PATH are links to this, since TMPDIR may be mounted noexec.
# As in lib.sh, our deadlines follow the real clock.
FAKETIME_DONT_FAKE_MONOTONIC=1 exec "$PROBER_PYTHON" -m proberlib.cli.lib "${0##*/}" "$@"
