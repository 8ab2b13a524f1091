/* `greeting;` answers with a word. Under `greeting_leak on;` each request also loses a block. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

extern ngx_module_t ngx_http_greeting_module;
extern char *greeting_text;

void *volatile greeting_lost;

static ngx_int_t
greeting_handler(ngx_http_request_t *r)
{
    ngx_flag_t *leaks = ngx_http_get_module_loc_conf(r, ngx_http_greeting_module);
    ngx_http_complex_value_t body;

    if (*leaks == 1) {
        greeting_lost = malloc(100);
    }

    ngx_memzero(&body, sizeof(body));
    body.value.data = (u_char *) greeting_text;
    body.value.len = ngx_strlen(greeting_text);
    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &body);
}

static char *
greeting(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = greeting_handler;
    return NGX_CONF_OK;
}

static void *
greeting_create_conf(ngx_conf_t *cf)
{
    ngx_flag_t *leaks = ngx_palloc(cf->pool, sizeof(ngx_flag_t));

    if (leaks != NULL) {
        *leaks = NGX_CONF_UNSET;
    }
    return leaks;
}

static ngx_command_t greeting_commands[] = {
    { ngx_string("greeting"), NGX_HTTP_LOC_CONF | NGX_CONF_NOARGS, greeting, 0, 0, NULL },
    { ngx_string("greeting_leak"), NGX_HTTP_LOC_CONF | NGX_CONF_FLAG, ngx_conf_set_flag_slot,
      NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t greeting_context = { NULL, NULL, NULL, NULL, NULL, NULL, greeting_create_conf, NULL };

ngx_module_t ngx_http_greeting_module = {
    NGX_MODULE_V1, &greeting_context, greeting_commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
