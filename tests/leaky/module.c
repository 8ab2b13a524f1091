/* The directives, and what nginx needs to load the module. */

#include "leaky.h"

static void
leaky_set_handler(ngx_conf_t *cf, ngx_http_handler_pt handler)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = handler;
}

static char *
leaky_probe(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_set_handler(cf, leaky_probe_handler);
    return NGX_CONF_OK;
}

static char *
leaky_finalize_twice(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_set_handler(cf, leaky_finalize_twice_handler);
    return NGX_CONF_OK;
}

static char *
leaky_leak(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_loc_conf_t  *location = conf;

    if (location->rules == NULL) {
        location->rules = ngx_array_create(cf->pool, 1, sizeof(leaky_rule_t));
    }

    leaky_rule_t  *rule = location->rules ? ngx_array_push(location->rules) : NULL;

    if (rule == NULL) {
        return NGX_CONF_ERROR;
    }

    leaky_set_handler(cf, leaky_leak_handler);
    return leaky_parse_rule(cf, rule);
}

static ngx_int_t
leaky_init_zone(ngx_shm_zone_t *zone, void *data)
{
    return NGX_OK;
}

/* As Angie does for a status_zone, this uses the zone from its first byte. The master needs the lock's pointer. */
static ngx_int_t
leaky_init_plain_zone(ngx_shm_zone_t *zone, void *data)
{
    ngx_memzero(zone->shm.addr, offsetof(ngx_slab_pool_t, mutex));
    return NGX_OK;
}

static char *
leaky_zone(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_main_conf_t  *http = conf;
    ngx_str_t          *words = cf->args->elts;
    ssize_t             size = ngx_parse_size(&words[2]);

    if (size < (ssize_t) (8 * ngx_pagesize) || size > (ssize_t) LEAKY_BUDGET) {
        return "needs a size from 8 pages to 1024m";
    }

    ngx_shm_zone_t  *zone = ngx_shared_memory_add(cf, &words[1], size, &ngx_http_leaky_module);

    if (zone == NULL) {
        return NGX_CONF_ERROR;
    }

    if (ngx_strcmp(words[0].data, "leaky_plain_zone") == 0) {
        zone->init = leaky_init_plain_zone;
        return NGX_CONF_OK;
    }

    zone->init = leaky_init_zone;

    if (http->zone == NULL) {
        http->zone = zone;
    }

    return NGX_CONF_OK;
}

static char *
leaky_linger(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_main_conf_t  *http = conf;

    http->linger = 1;
    return NGX_CONF_OK;
}

static void *
leaky_create_main_conf(ngx_conf_t *cf)
{
    leaky_main_conf_t  *http = ngx_pcalloc(cf->pool, sizeof(leaky_main_conf_t));

    if (http) {
        http->startup_size = NGX_CONF_UNSET_SIZE;
        http->startup_blocks = NGX_CONF_UNSET;
    }

    return http;
}

static void *
leaky_create_loc_conf(ngx_conf_t *cf)
{
    return ngx_pcalloc(cf->pool, sizeof(leaky_loc_conf_t));
}

static char *
leaky_merge_loc_conf(ngx_conf_t *cf, void *parent, void *child)
{
    leaky_main_conf_t  *http = ngx_http_conf_get_module_main_conf(cf, ngx_http_leaky_module);
    leaky_loc_conf_t   *outer = parent, *location = child;

    /* An `if` block keeps its location's handler, so it needs the rules too. */
    if (location->rules == NULL) {
        location->rules = outer->rules;
        return NGX_CONF_OK;
    }

    leaky_rule_t  *rules = location->rules->elts;

    for (ngx_uint_t i = 0; i < location->rules->nelts; i++) {
        if (leaky_is_kind(&rules[i], "slab") && http->zone == NULL) {
            ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "\"leak slab\" needs a \"leaky_zone\"");
            return NGX_CONF_ERROR;
        }
    }

    return NGX_CONF_OK;
}

static ngx_command_t  leaky_commands[] = {
    { ngx_string("leak"), NGX_HTTP_LOC_CONF|NGX_CONF_1MORE,
      leaky_leak, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_probe"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS,
      leaky_probe, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_finalize_twice"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS,
      leaky_finalize_twice, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_websocket"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      leaky_websocket, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_zone"), NGX_HTTP_MAIN_CONF|NGX_CONF_TAKE2,
      leaky_zone, NGX_HTTP_MAIN_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_plain_zone"), NGX_HTTP_MAIN_CONF|NGX_CONF_TAKE2,
      leaky_zone, NGX_HTTP_MAIN_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_blocks"), NGX_HTTP_MAIN_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_num_slot, NGX_HTTP_MAIN_CONF_OFFSET, offsetof(leaky_main_conf_t, startup_blocks), NULL },

    { ngx_string("leak_on_reload"), NGX_HTTP_MAIN_CONF|NGX_CONF_1MORE,
      leaky_on_reload, NGX_HTTP_MAIN_CONF_OFFSET, 0, NULL },

    { ngx_string("leak_at_startup"), NGX_HTTP_MAIN_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_size_slot, NGX_HTTP_MAIN_CONF_OFFSET, offsetof(leaky_main_conf_t, startup_size), NULL },

    { ngx_string("leaky_linger"), NGX_HTTP_MAIN_CONF|NGX_CONF_NOARGS,
      leaky_linger, NGX_HTTP_MAIN_CONF_OFFSET, 0, NULL },

    ngx_null_command
};

static ngx_http_module_t  leaky_context = {
    .create_main_conf = leaky_create_main_conf,
    .create_loc_conf = leaky_create_loc_conf,
    .merge_loc_conf = leaky_merge_loc_conf
};

ngx_module_t  ngx_http_leaky_module = {
    NGX_MODULE_V1,
    .ctx = &leaky_context,
    .commands = leaky_commands,
    .type = NGX_HTTP_MODULE,
    .init_module = leaky_init_module,
    .init_process = leaky_init_process
};

extern ngx_module_t  ngx_http_leaky_fetch_module, ngx_http_leaky_filter_module, ngx_http_leaky_conditions_module;

/* load_module looks these up. nginx's own build would generate them. */
ngx_module_t  *ngx_modules[] = {
    &ngx_http_leaky_module, &ngx_http_leaky_fetch_module, &ngx_http_leaky_filter_module,
    &ngx_http_leaky_conditions_module, NULL
};

char  *ngx_module_names[] = {
    "ngx_http_leaky_module", "ngx_http_leaky_fetch_module", "ngx_http_leaky_filter_module",
    "ngx_http_leaky_conditions_module", NULL
};

char  *ngx_module_order[] = { "ngx_http_leaky_filter_module", "ngx_http_copy_filter_module", NULL };
