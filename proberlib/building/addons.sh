# nginx's `configure` reads this as the `config` of its only addon, and it reads the real ones in turn.
#
# A `config` from before nginx 1.9.11 only adds to the lists of a static build. For a dynamic build, this takes those
# additions back and declares them as one dynamic module, at the very place among the modules that they would have had.
#
# It is given prober_folders, and prober_link: the value of ngx_module_link that the last of them is to see.
# shellcheck shell=sh disable=SC2034,SC2086,SC2154,SC1091

prober_lists="CORE_MODULES EVENT_MODULES HTTP_MODULES HTTP_FILTER_MODULES HTTP_AUX_FILTER_MODULES
              HTTP_INIT_FILTER_MODULES MAIL_MODULES STREAM_MODULES"
prober_source_lists="NGX_ADDON_SRCS CORE_SRCS HTTP_SRCS MAIL_SRCS STREAM_SRCS"

# The words in the variables that are named.
prober_words() {
    for prober_name; do
        eval "echo \$$prober_name"
    done | tr '\n' ' '
}

# The words of the second argument that the first lacks.
prober_added() {
    for prober_word in $2; do
        case " $1 " in
            *" $prober_word "*) ;;
            *) printf '%s ' "$prober_word" ;;
        esac
    done
}

prober_declare_dynamic() {
    ngx_module_order=$(prober_words $prober_lists)
    ngx_module_srcs=$(prober_added "$prober_old_sources" "$(prober_words $prober_source_lists)")
    for prober_name in $prober_lists $prober_source_lists; do
        eval "$prober_name=\$prober_old_$prober_name"
    done
    ngx_module_type=HTTP ngx_module_name=$prober_names ngx_module_incs='' ngx_module_deps='' ngx_module_libs=''
    ngx_module_link=DYNAMIC
    . auto/module
}

# Many a `config` names its libraries only for a static build, and nginx links C++ as if it were C.
prober_add_libraries() {
    prober_libraries=$CORE_LIBS
    prober_sources=$NGX_ADDON_SRCS
    for prober_file in $prober_files; do
        prober_sources="$prober_sources $(prober_words "${prober_file}_SRCS")"
    done
    case "$prober_sources " in
        *".cc "* | *".cpp "*) prober_libraries="$prober_libraries -lstdc++" ;;
    esac
    for prober_file in $prober_files; do
        eval "${prober_file}_LIBS=\"\$${prober_file}_LIBS \$prober_libraries\""
    done
    CORE_LIBS="$prober_old_libraries $prober_libraries"
}

# A distribution's static library seldom fits into a shared object, so the linker is left to choose.
prober_prefer_shared_libraries() {
    for prober_name in NGX_LD_OPT $(printf '%s_LIBS ' $prober_files); do
        eval "prober_libraries=\$$prober_name"
        prober_libraries=$(printf '%s' "$prober_libraries" | sed 's/-l:lib\([^ ]*\)\.a/-l\1/g')
        eval "$prober_name=\$prober_libraries"
    done
}

# nginx looks in these for `config.make` later on.
prober_wanted=$ngx_module_link
if [ $prober_wanted = DYNAMIC ]; then
    DYNAMIC_ADDONS=$prober_folders
else
    NGX_ADDONS=$prober_folders
fi

for prober_folder in $prober_folders; do
    for prober_name in $prober_lists $prober_source_lists; do
        eval "prober_old_$prober_name=\$$prober_name"
    done
    prober_old_names=$(prober_words $prober_lists)
    prober_old_sources=$(prober_words $prober_source_lists)
    prober_old_files=$DYNAMIC_MODULES
    prober_old_libraries=$CORE_LIBS

    CORE_LIBS='' ngx_module_type='' ngx_module_name='' ngx_module_incs='' ngx_module_deps='' ngx_module_srcs=''
    ngx_module_libs='' ngx_module_order='' ngx_module_link=$prober_wanted ngx_addon_dir=$prober_folder
    if [ "$prober_folder" = "${prober_folders##* }" ]; then
        ngx_module_link=$prober_link
    fi
    echo "reading $ngx_addon_dir/config"
    . "$ngx_addon_dir/config"

    prober_names=$(prober_added "$prober_old_names" "$(prober_words $prober_lists)")
    if [ $prober_wanted = DYNAMIC ] && [ -n "$prober_names" ] && [ "$DYNAMIC_MODULES" = "$prober_old_files" ]; then
        prober_declare_dynamic
    fi
    prober_files=$(prober_added "$prober_old_files" "$DYNAMIC_MODULES")
    prober_add_libraries
    if [ -n "$prober_files" ]; then
        prober_prefer_shared_libraries
    fi
done

# What the last folder declared: a line of .so files, and a line of modules.
{
    echo $prober_files
    if [ $prober_wanted = DYNAMIC ]; then
        for prober_file in $prober_files; do
            prober_words "${prober_file}_MODULES"
        done
    else
        echo $prober_names
    fi
} >"$NGX_OBJS/declared"
