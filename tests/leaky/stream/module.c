/* A stream module that leaks on demand. It is built apart, since it needs nginx's stream module to be loaded. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_stream.h>
#include <nginx.h>

#define LEAKY_BLOCK       64
#define LEAKY_MOST_LOST   (((size_t) 1 << 30) / LEAKY_BLOCK)

typedef struct {
    ngx_str_t  moment;
} leaky_server_conf_t;

extern ngx_module_t  ngx_stream_leaky_module;

static ngx_stream_filter_pt  leaky_next_filter;
static size_t                leaky_lost;
static void *volatile        leaky_last_block;

static ngx_flag_t
leaky_is_due(ngx_stream_session_t *s, const char *moment)
{
    leaky_server_conf_t  *server = ngx_stream_get_module_srv_conf(s, ngx_stream_leaky_module);

    return server->moment.data && ngx_strcmp(server->moment.data, moment) == 0 && leaky_lost++ < LEAKY_MOST_LOST;
}

static ngx_int_t
leaky_filter(ngx_stream_session_t *s, ngx_chain_t *in, ngx_uint_t from_upstream)
{
    /* The session's pool is freed on close, so only a client that stays can show this. */
    if (in && !from_upstream && leaky_is_due(s, "message")) {
        leaky_last_block = ngx_pmemalign(s->connection->pool, LEAKY_BLOCK, sizeof(void *));
    }

    return leaky_next_filter(s, in, from_upstream);
}

static ngx_int_t
leaky_session_over(ngx_stream_session_t *s)
{
    if (leaky_is_due(s, "session") || (s->connection->read->error && leaky_is_due(s, "abort"))) {
        leaky_last_block = malloc(LEAKY_BLOCK);
    }

    return NGX_OK;
}

static ngx_int_t
leaky_hook_in(ngx_conf_t *cf)
{
    ngx_stream_core_main_conf_t  *core = ngx_stream_conf_get_module_main_conf(cf, ngx_stream_core_module);
    ngx_stream_handler_pt        *handler = ngx_array_push(&core->phases[NGX_STREAM_LOG_PHASE].handlers);

    if (handler == NULL) {
        return NGX_ERROR;
    }

    *handler = leaky_session_over;
    leaky_next_filter = ngx_stream_top_filter;
    ngx_stream_top_filter = leaky_filter;
    return NGX_OK;
}

static void *
leaky_create_server_conf(ngx_conf_t *cf)
{
    return ngx_pcalloc(cf->pool, sizeof(leaky_server_conf_t));
}

static ngx_command_t  leaky_commands[] = {
    { ngx_string("leak_on"), NGX_STREAM_SRV_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_str_slot, NGX_STREAM_SRV_CONF_OFFSET, offsetof(leaky_server_conf_t, moment), NULL },

    ngx_null_command
};

static ngx_stream_module_t  leaky_context = {
    .postconfiguration = leaky_hook_in,
    .create_srv_conf = leaky_create_server_conf
};

ngx_module_t  ngx_stream_leaky_module = {
    NGX_MODULE_V1,
    .ctx = &leaky_context,
    .commands = leaky_commands,
    .type = NGX_STREAM_MODULE
};

ngx_module_t  *ngx_modules[] = { &ngx_stream_leaky_module, NULL };
char          *ngx_module_names[] = { "ngx_stream_leaky_module", NULL };
