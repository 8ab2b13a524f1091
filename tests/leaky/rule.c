/* Parses `KIND [option=value]...`. A line that could not leak as written is refused. */

#include "leaky.h"

static void
leaky_plant_nothing(leaky_rule_t *rule, ngx_http_request_t *r)
{
}

LEAKY_KIND(none, leaky_plant_nothing, .pooled = 1);

/* The linker gathers every LEAKY_KIND between these two. */
extern const leaky_kind_t *const  __start_leaky_kinds[] __attribute__((visibility("hidden")));
extern const leaky_kind_t *const  __stop_leaky_kinds[] __attribute__((visibility("hidden")));

static const leaky_kind_t *
leaky_find_kind(ngx_str_t *name)
{
    for (const leaky_kind_t *const *kind = __start_leaky_kinds; kind < __stop_leaky_kinds; kind++) {
        if (ngx_strcmp((*kind)->name, name->data) == 0) {
            return *kind;
        }
    }

    return NULL;
}

static const char  *leaky_triggers[] = {
    [LEAKY_ON_REQUEST] = "request",
    [LEAKY_ON_ABORT] = "abort",
    [LEAKY_ON_POST] = "post",
    [LEAKY_ON_KEEPALIVE] = "keepalive",
    [LEAKY_ON_PRESSURE] = "pressure",
    [LEAKY_ON_PERIOD] = "period",
    NULL
};

static const char  *leaky_carvings[] = {
    [LEAKY_FROM_START] = "start",
    [LEAKY_FROM_END] = "end",
    [LEAKY_FROM_BOTH] = "both",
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
leaky_parse_choice(ngx_str_t *value, const char **choices, unsigned *choice)
{
    for (*choice = 0; choices[*choice]; (*choice)++) {
        if (ngx_strcmp(value->data, choices[*choice]) == 0) {
            return 1;
        }
    }

    return 0;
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

    return (leaky_has_key(word, "on=", &value) && leaky_parse_choice(&value, leaky_triggers, &rule->on))
           || (leaky_has_key(word, "from=", &value) && leaky_parse_choice(&value, leaky_carvings, &rule->from))
           || (leaky_has_key(word, "every=", &value) && leaky_parse_number(&value, 1, &rule->every))
           || (leaky_has_key(word, "first=", &value) && leaky_parse_number(&value, 1, &rule->first))
           || (leaky_has_key(word, "keep=", &value) && leaky_parse_number(&value, 1, &rule->keep))
           || (leaky_has_key(word, "after=", &value) && leaky_parse_number(&value, 0, &rule->after))
           || (leaky_has_key(word, "delay=", &value) && leaky_parse_number(&value, 0, &rule->delay))
           || (leaky_has_key(word, "hold=", &value) && leaky_parse_number(&value, 0, &rule->hold));
}

char *
leaky_parse_rule(ngx_conf_t *cf, leaky_rule_t *rule)
{
    ngx_str_t           *words = cf->args->elts;
    const leaky_kind_t  *kind = leaky_find_kind(&words[1]);

    if (kind == NULL) {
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
