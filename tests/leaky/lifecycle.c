/* What happens at a configuration load and at a worker's start. */

#include "leaky.h"

#define LEAKY_LINGER_MS  1000

/* The master keeps the module mapped across reloads, so this survives them. */
ngx_uint_t  leaky_generation;

char *
leaky_on_reload(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_rule_t   rule;
    char          *error = leaky_parse_rule(cf, &rule);

    if (error != NGX_CONF_OK) {
        return error;
    }

    if (rule.on != LEAKY_ON_REQUEST || rule.every != 1 || rule.first != NGX_MAX_INT_T_VALUE
        || rule.after || rule.delay)
    {
        return "takes only path= and size=";
    }

    rule.seen = leaky_generation + 1;

    if (leaky_is_kind(&rule, "cycle")) {
        for (ngx_uint_t piece = 1; piece <= rule.seen; piece++) {
            leaky_fill_pool(cf->cycle->pool, rule.size, piece);
        }

    } else if (rule.kind->descriptor || rule.kind->at_load || leaky_is_kind(&rule, "malloc")
               || leaky_is_kind(&rule, "none"))
    {
        rule.kind->plant(&rule, NULL);

    } else {
        return "takes file, socket, eventfd, malloc, cycle or none";
    }

    return NGX_CONF_OK;
}

/* nginx calls this only once it has accepted a configuration. */
ngx_int_t
leaky_init_module(ngx_cycle_t *cycle)
{
    leaky_generation++;
    return NGX_OK;
}

static void
leaky_lingering_timer(ngx_event_t *ev)
{
    leaky_start_timer(ev, leaky_lingering_timer, LEAKY_LINGER_MS);
}

ngx_int_t
leaky_init_process(ngx_cycle_t *cycle)
{
    static ngx_event_t   linger;
    leaky_main_conf_t   *http = ngx_http_cycle_get_module_main_conf(cycle, ngx_http_leaky_module);

    if (http == NULL || ngx_process == NGX_PROCESS_HELPER) {
        return NGX_OK;
    }

    if (http->startup_size != NGX_CONF_UNSET_SIZE) {
        leaky_lose_block(http->startup_size, 0);
    }

    for (ngx_int_t block = 0; block < http->startup_blocks; block++) {
        leaky_lose_block(16 + 16 * (ngx_random() % 3), block);
    }

    if (http->linger) {
        leaky_lingering_timer(&linger);
    }

    return NGX_OK;
}
