#!/bin/sh
# A scenario's ./prober and the commands on its PATH are links to this, since TMPDIR may be mounted noexec.
exec "$PROBER_PYTHON" -m proberlib.cli.lib "${0##*/}" "$@"
