/* Parses `KIND [option=value]...`. A line that could not leak as written is refused. */

#include "leaky.h"

static void
leaky_plant_nothing(leaky_rule_t *rule, ngx_http_request_t *r)
{
}

static const leaky_kind_t  leaky_kinds[] = {
    { "none", leaky_plant_nothing, .pooled = 1 },
    { "file", leaky_plant_file, .descriptor = 1 },
    { "socket", leaky_plant_socket, .descriptor = 1 },
    { "eventfd", leaky_plant_eventfd, .descriptor = 1 },
    { "timer", .plant = leaky_plant_timer },
    { "cleanup", .plant = leaky_plant_cleanup },
    { "connection", .plant = leaky_plant_connection },
    { "thread", .plant = leaky_plant_thread },
    { "request", .plant = leaky_plant_request },
    { "cycle", leaky_plant_cycle, .default_size = 64, .pooled = 1 },
    { "large", leaky_plant_large, .default_size = 8192, .pooled = 1 },
    { "malloc", leaky_plant_malloc, .default_size = 64, .pooled = 1 },
    { "mmap", leaky_plant_mmap, .default_size = 4096 },
    { "slab", leaky_plant_slab, .default_size = 32 },
    { "deferred", leaky_plant_deferred, .default_size = 64 },
    { "crash", .plant = leaky_plant_crash },
    { "use_after_free", .plant = leaky_plant_use_after_free },
    { "alert", .plant = leaky_plant_alert },
    { "hang", .plant = leaky_plant_hang },
    { "deaf", .plant = leaky_plant_deaf },
    { .name = NULL }
};

static const char  *leaky_triggers[] = {
    [LEAKY_ON_REQUEST] = "request",
    [LEAKY_ON_ABORT] = "abort",
    [LEAKY_ON_POST] = "post",
    [LEAKY_ON_KEEPALIVE] = "keepalive",
    [LEAKY_ON_PRESSURE] = "pressure",
    [LEAKY_ON_PERIOD] = "period",
    NULL
};

ngx_flag_t
leaky_is_kind(const leaky_rule_t *rule, const char *name)
{
    return ngx_strcmp(rule->kind->name, name) == 0;
}

static ngx_flag_t
leaky_has_key(ngx_str_t *word, const char *key, ngx_str_t *value)
{
    size_t  length = ngx_strlen(key);

    if (word->len <= length || ngx_strncmp(word->data, key, length) != 0) {
        return 0;
    }

    value->data = word->data + length;
    value->len = word->len - length;
    return 1;
}

static ngx_flag_t
leaky_parse_number(ngx_str_t *value, ngx_int_t least, ngx_uint_t *number)
{
    ngx_int_t  parsed = ngx_atoi(value->data, value->len);

    *number = parsed;
    return parsed >= least;
}

static ngx_flag_t
leaky_parse_option(leaky_rule_t *rule, ngx_str_t *word)
{
    ngx_str_t  value;

    if (leaky_has_key(word, "size=", &value)) {
        rule->size = ngx_parse_size(&value);
        return rule->size > 0 && rule->size <= LEAKY_BUDGET;
    }

    if (leaky_has_key(word, "path=", &value)) {
        rule->path = (char *) value.data;
        return 1;
    }

    if (leaky_has_key(word, "on=", &value)) {
        for (rule->on = 0; leaky_triggers[rule->on]; rule->on++) {
            if (ngx_strcmp(value.data, leaky_triggers[rule->on]) == 0) {
                return 1;
            }
        }

        return 0;
    }

    return (leaky_has_key(word, "every=", &value) && leaky_parse_number(&value, 1, &rule->every))
           || (leaky_has_key(word, "first=", &value) && leaky_parse_number(&value, 1, &rule->first))
           || (leaky_has_key(word, "after=", &value) && leaky_parse_number(&value, 0, &rule->after))
           || (leaky_has_key(word, "delay=", &value) && leaky_parse_number(&value, 0, &rule->delay))
           || (leaky_has_key(word, "hold=", &value) && leaky_parse_number(&value, 0, &rule->hold));
}

char *
leaky_parse_rule(ngx_conf_t *cf, leaky_rule_t *rule)
{
    ngx_str_t           *words = cf->args->elts;
    const leaky_kind_t  *kind = leaky_kinds;

    while (kind->name && ngx_strcmp(kind->name, words[1].data) != 0) {
        kind++;
    }

    if (kind->name == NULL) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "unknown kind of leak \"%V\"", &words[1]);
        return NGX_CONF_ERROR;
    }

    *rule = (leaky_rule_t) {
        .kind = kind, .size = kind->default_size, .path = "/dev/null",
        .every = 1, .first = NGX_MAX_INT_T_VALUE, .hold = 50
    };

    for (ngx_uint_t i = 2; i < cf->args->nelts; i++) {
        if (!leaky_parse_option(rule, &words[i])) {
            ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "invalid parameter \"%V\"", &words[i]);
            return NGX_CONF_ERROR;
        }
    }

    if (rule->on == LEAKY_ON_KEEPALIVE && !kind->pooled) {
        return "takes on=keepalive only with malloc, cycle, large or none";
    }

    /* nginx frees an aborted request whatever its count. */
    if ((rule->on == LEAKY_ON_ABORT || rule->on == LEAKY_ON_PERIOD) && leaky_is_kind(rule, "request")) {
        return "cannot keep a request on=abort or on=period";
    }

    return NGX_CONF_OK;
}
