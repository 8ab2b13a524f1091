/* `mute;` answers 204. If its allocation fails it says nothing, and the request ends only as its client leaves. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>


static ngx_int_t
mute_handler(ngx_http_request_t *r)
{
    if (ngx_palloc(r->pool, 1) == NULL) {
        r->main->count++;
        r->read_event_handler = ngx_http_test_reading;
        return NGX_DONE;
    }
    return NGX_HTTP_NO_CONTENT;
}


static char *
mute_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = mute_handler;
    return NGX_CONF_OK;
}


static ngx_command_t  mute_commands[] = {
    { ngx_string("mute"), NGX_HTTP_LOC_CONF | NGX_CONF_NOARGS, mute_directive, 0, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t  mute_context;

ngx_module_t  ngx_http_mute_module = {
    NGX_MODULE_V1, &mute_context, mute_commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL,
    NGX_MODULE_V1_PADDING
};
