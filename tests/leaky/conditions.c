/* `leaky_if VALUE KIND` plants a bug in some requests only, and `leaky_wait HOW` keeps clients waiting. */

#include "leaky.h"

#define LEAKY_SLOW_MS  30000

typedef struct {
    ngx_http_complex_value_t   condition;
    leaky_rule_t               rule;
    ngx_uint_t                 wait;
} leaky_conditions_conf_t;

enum { LEAKY_FORGOTTEN = 1, LEAKY_POLL, LEAKY_HEEDLESS_POLL, LEAKY_SLOW };

static ngx_conf_enum_t  leaky_waits[] = {
    { ngx_string("forgotten"), LEAKY_FORGOTTEN },
    { ngx_string("poll"), LEAKY_POLL },
    { ngx_string("heedless_poll"), LEAKY_HEEDLESS_POLL },
    { ngx_string("slow"), LEAKY_SLOW },
    { ngx_null_string, 0 }
};

extern ngx_module_t  ngx_http_leaky_conditions_module;

static ngx_int_t
leaky_log_handler(ngx_http_request_t *r)
{
    leaky_conditions_conf_t  *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_conditions_module);
    ngx_str_t                 value;

    if (location->rule.kind && ngx_http_complex_value(r, &location->condition, &value) == NGX_OK && value.len) {
        location->rule.kind->plant(&location->rule, r);
    }

    return NGX_OK;
}

static char *
leaky_if(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_conditions_conf_t           *location = conf;
    ngx_str_t                         *words = cf->args->elts;
    ngx_http_compile_complex_value_t   compile = { .cf = cf, .value = &words[1], .complex_value = &location->condition };

    if (ngx_http_compile_complex_value(&compile) != NGX_OK) {
        return NGX_CONF_ERROR;
    }

    /* The parser of rules looks for the kind in the second word. */
    words[1] = words[2];
    cf->args->nelts = 2;
    return leaky_parse_rule(cf, &location->rule);
}

static void
leaky_answer_at_last(ngx_event_t *ev)
{
    ngx_http_request_t  *r = ev->data;

    ngx_http_finalize_request(r, NGX_HTTP_NO_CONTENT);
}

static void
leaky_forget_client(void *data)
{
    ngx_event_t  *timer = data;

    if (timer->timer_set) {
        ngx_del_timer(timer);
    }
}

static ngx_int_t
leaky_wait_handler(ngx_http_request_t *r)
{
    leaky_conditions_conf_t  *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_conditions_module);

    /* A request for a page is answered, so that only some shapes have to wait. */
    if (r->args.len == 0) {
        return NGX_HTTP_NO_CONTENT;
    }

    if (location->wait != LEAKY_FORGOTTEN) {
        ngx_http_cleanup_t  *at_end = ngx_http_cleanup_add(r, sizeof(ngx_event_t));

        if (at_end == NULL) {
            return NGX_HTTP_INTERNAL_SERVER_ERROR;
        }

        ngx_event_t  *timer = at_end->data;

        *timer = (ngx_event_t) { .data = r, .handler = leaky_answer_at_last, .log = r->connection->log };
        at_end->handler = leaky_forget_client;

        if (location->wait == LEAKY_SLOW) {
            ngx_add_timer(timer, LEAKY_SLOW_MS);
        }
    }

    if (location->wait != LEAKY_HEEDLESS_POLL) {
        r->read_event_handler = ngx_http_test_reading;

        /* A close that arrived with the request raises no event of its own. */
        if (r->connection->read->ready) {
            ngx_post_event(r->connection->read, &ngx_posted_events);
        }
    }

    r->main->count++;
    return NGX_DONE;
}

static char *
leaky_wait(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = leaky_wait_handler;
    return ngx_conf_set_enum_slot(cf, cmd, conf);
}

static ngx_int_t
leaky_join_log_phase(ngx_conf_t *cf)
{
    ngx_http_core_main_conf_t  *core = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);
    ngx_http_handler_pt        *handler = ngx_array_push(&core->phases[NGX_HTTP_LOG_PHASE].handlers);

    if (handler == NULL) {
        return NGX_ERROR;
    }

    *handler = leaky_log_handler;
    return NGX_OK;
}

static void *
leaky_create_conditions_conf(ngx_conf_t *cf)
{
    leaky_conditions_conf_t  *location = ngx_pcalloc(cf->pool, sizeof(leaky_conditions_conf_t));

    if (location) {
        location->wait = NGX_CONF_UNSET_UINT;
    }

    return location;
}

static char *
leaky_merge_conditions_conf(ngx_conf_t *cf, void *parent, void *child)
{
    leaky_conditions_conf_t  *outer = parent, *location = child;

    if (location->rule.kind == NULL) {
        location->condition = outer->condition;
        location->rule = outer->rule;
    }

    return NGX_CONF_OK;
}

static ngx_command_t  leaky_conditions_commands[] = {
    { ngx_string("leaky_if"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE2, leaky_if, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },

    { ngx_string("leaky_wait"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      leaky_wait, NGX_HTTP_LOC_CONF_OFFSET, offsetof(leaky_conditions_conf_t, wait), leaky_waits },

    ngx_null_command
};

static ngx_http_module_t  leaky_conditions_context = {
    .postconfiguration = leaky_join_log_phase,
    .create_loc_conf = leaky_create_conditions_conf,
    .merge_loc_conf = leaky_merge_conditions_conf
};

ngx_module_t  ngx_http_leaky_conditions_module = {
    NGX_MODULE_V1,
    .ctx = &leaky_conditions_context,
    .commands = leaky_conditions_commands,
    .type = NGX_HTTP_MODULE
};
