# Shared by the set-up scripts and the launchers, which set $root to the checkout first.
# The checks run before every launch, so they use shell builtins only.
# shellcheck shell=bash

venv=${root:?}/.venv
cache=$root/.cache
nginx_failed=$cache/nginx.failed

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

die() {
    say "$@"
    exit 1
}

# install_command APT_PACKAGE DNF_PACKAGE
install_command() {
    if type -P dnf >/dev/null; then
        echo "sudo dnf install $2"
    else
        echo "sudo apt-get install $1"
    fi
}

# take_lock FILE: held until this process ends, however it ends.
take_lock() {
    local fd cure="copy the checkout to a folder that you can write to, and run it there"
    { mkdir -p -- "${1%/*}" && : >>"$1"; } 2>/dev/null || die "cannot write to ${1%/*}; $cure"
    exec {fd}>>"$1"
    flock --nonblock "$fd" && return
    say "waiting for another run to finish"
    flock "$fd"
}

# Sets $recipe to all that an install depends on. A venv holds absolute paths, so that includes its place.
read_recipe() {
    IFS= read -r -d '' recipe <"$root/setup.cfg" || true
    recipe=$root$'\n'$recipe
}

# is_installed base|dev
is_installed() {
    local recipe stamp
    [[ -x $venv/bin/python && -x $venv/bin/proberlib && -r $venv/installed.$1 ]] || return 1
    read_recipe
    IFS= read -r -d '' stamp <"$venv/installed.$1" || true
    [[ $stamp == "$recipe" ]]
}

has_nginx() {
    local built
    [[ -n ${PROBER_NGINX-} ]] && return
    [[ -x $venv/bin/nginx && -x $cache/nginx/usr/sbin/nginx ]] && return
    for built in "${PROBER_BUILD:-/dev/null}"/objs/{nginx,angie} \
        "${PROBER_ROOT:-/dev/null}"/.build/*/objs/{nginx,angie} \
        /usr/sbin/nginx /usr/local/nginx/sbin/nginx; do
        [[ -x $built ]] && return
    done
    type -P nginx >/dev/null
}

# A launcher does not repeat a download of nginx that failed; running ci/setup by hand does.
is_ready_to_launch() {
    is_installed base && { has_nginx || [[ -e $nginx_failed ]]; }
}
