# shellcheck shell=bash
# old_command_line [FLAVOR] [VERSION] [FLAG...]: sets run_flags to the same in the words of `proberlib run`.
old_command_line() {
    local flag
    run_flags=()
    for flag in --flavor --nginx-version; do
        [[ $# -gt 0 && $1 != -* ]] || break
        if [[ -n $1 ]]; then run_flags+=("$flag" "$1"); fi
        shift
    done
    run_flags+=("$@")
}
