# shellcheck shell=bash
# The functions that a scenario's env and driver.sh call. The logic behind them lives in Python.

_prober_python() { "${PROBER_PYTHON:-python3}" -m proberlib.cli.lib "$@"; }

# A preloaded libfaketime would also step the clock that our deadlines follow.
_prober() { FAKETIME_DONT_FAKE_MONOTONIC=1 _prober_python "$@"; }

# In a scenario, the launchers of these two have the runner do the waiting.
_prober_wait() {
    if [[ -n ${PROBER_SOCKET-} && -x ${PROBER_SOCKET%/*}/bin/$1 ]]; then
        PROBER_PYTHON=${PROBER_PYTHON:-python3} "${PROBER_SOCKET%/*}/bin/$1" "${@:2}"
    else
        _prober "$@"
    fi
}

# Has the runner act for this shell, which is why even unexported settings go along. The reply is shell code.
_prober_runner() {
    local _name _reply _settings=()
    for _name in "${!PROBER_@}"; do _settings+=("$_name=${!_name-}"); done
    _reply=$(_prober_python runner "${_settings[@]}" -- "$@") || exit
    eval "$_reply"
}

prober_slope_check() { _prober prober_slope_check "$@"; }
prober_signal_wait() { _prober_wait prober_signal_wait "$@"; }
prober_drain_wait() { _prober_wait prober_drain_wait "$@"; }
prober_probe_body() { _prober probe_body "$@"; }
prober_probe_pid() { _prober probe_pid "$@"; }
prober_probe_normalize() { printf %s "$1" | _prober probe_normalize; }
prober_config_wait() { _prober config_wait "$@"; }
prober_wait_listen() { _prober wait_listen "$@"; }
prober_stimulus_get() { _prober stimulus_get "$@"; }
prober_strace_counts() { _prober strace_counts "$@"; }
prober_strace_family_sum() { printf %s "$1" | _prober strace_family_sum "${2-}"; }

# Drivers call these two in tight loops, so they start no program.
prober_probe_field() {
    local pattern='[[:space:]]*:[[:space:]]*([0-9]+)'
    [[ $1 =~ \""$2"\"$pattern ]] || return 1
    printf '%s\n' "${BASH_REMATCH[1]}"
}

prober_served_by() {
    local pid pattern=$'^HTTP/1\\.[01] 200([ \r\n]|$)'
    [[ $1 =~ $pattern ]] && pid=$(prober_probe_field "$1" pid) && [[ $pid == "$2" ]]
}

prober_make_prefix() { [[ -n ${PROBER_PREFIX-} ]] || _prober_runner make_prefix; }
prober_render_conf() { prober_make_prefix && _prober_runner render_conf "$@"; }
prober_check_conf() { _prober_runner check_conf; }
prober_boot() { _prober_runner boot; }
prober_stop() { _prober_runner stop; }
prober_scrape_log() { _prober_runner scrape_log; }
prober_scrape_valgrind() { _prober_runner scrape_valgrind; }
prober_backend_scrape() { _prober_runner backend_scrape; }
prober_backend_stop() { _prober_runner backend_stop; }

prober_backend_start() {
    [[ -f ${1-} ]] || return 0
    prober_make_prefix && _prober_runner backend_start "$1"
}

# The prefix is the runner's to delete, once the gates have read it.
prober_cleanup() {
    local status=$?
    prober_backend_stop
    prober_stop
    return "$status"
}
