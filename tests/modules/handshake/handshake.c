/*
 * `handshake full|resumed [MOST];` takes a block for each such TLS handshake. With MOST it is a cache, and no leak.
 * `handshake_one_in N;` takes it only for every Nth of them.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

static ngx_flag_t  is_for_resumed;
static ngx_int_t   one_in = 1, seen;
static ngx_int_t   most = NGX_MAX_INT_T_VALUE;
void *volatile     handshake_latest;

static ngx_int_t
handshake_handler(ngx_http_request_t *r)
{
    ngx_http_complex_value_t    text = { ngx_string("ok") };
    ngx_str_t                   name = ngx_string("ssl_session_reused");
    ngx_http_variable_value_t  *reused = ngx_http_get_variable(r, &name, ngx_hash_key(name.data, name.len));
    ngx_flag_t                  is_meant = (reused->data[0] == 'r') == is_for_resumed;

    if (r->connection->requests == 1 && is_meant && ++seen % one_in == 0 && most > 0) {
        most--;
        handshake_latest = malloc(40);  /* LEAK */
    }
    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &text);
}

/* For `ssl_certificate`, which nginx works out within the handshake. It is empty. */
static ngx_int_t
handshake_variable(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t data)
{
    u_char *volatile  text = ngx_pnalloc(r->pool, 1);

    *text = 0;  /* UNCHECKED */
    *value = (ngx_http_variable_value_t) { .valid = 1, .data = text };
    return NGX_OK;
}

static ngx_int_t
handshake_add_variable(ngx_conf_t *cf)
{
    ngx_str_t  name = ngx_string("handshake_variable");

    ngx_http_add_variable(cf, &name, 0)->get_handler = handshake_variable;
    return NGX_OK;
}

static char *
handshake_set(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    ngx_str_t                 *words = cf->args->elts;

    is_for_resumed = ngx_strcmp(words[1].data, "resumed") == 0;
    if (cf->args->nelts == 3) {
        most = ngx_atoi(words[2].data, words[2].len);
    }
    core->handler = handshake_handler;
    return NGX_CONF_OK;
}

static char *
handshake_set_one_in(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_str_t  *words = cf->args->elts;

    one_in = ngx_atoi(words[1].data, words[1].len);
    return NGX_CONF_OK;
}

static ngx_command_t  handshake_commands[] = {
    { ngx_string("handshake"), NGX_HTTP_LOC_CONF | NGX_CONF_TAKE12, handshake_set, 0, 0, NULL },
    { ngx_string("handshake_one_in"), NGX_HTTP_LOC_CONF | NGX_CONF_TAKE1, handshake_set_one_in, 0, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t  handshake_context = { .preconfiguration = handshake_add_variable };

ngx_module_t  ngx_http_handshake_module = {
    NGX_MODULE_V1, &handshake_context, handshake_commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
