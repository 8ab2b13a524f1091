/* A module whose causes have recorded ids. An id depends on the names of these functions and on the line of each call
 * within its function, so never edit them. `frozen;` leaks, leaks after a failed call, or crashes, as the path says.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

static void
frozen_leak(void)
{
    void *volatile  block = malloc(64);

    (void) block;
}

static void
frozen_leak_on_error(void)
{
    void *volatile  block = malloc(64);
    int             fd = open("/dev/null", O_RDONLY);

    if (fd == -1) {
        return;
    }

    close(fd);
    free(block);
}

static void
frozen_crash(void)
{
    char *volatile  nothing = NULL;

    setrlimit(RLIMIT_CORE, &(struct rlimit) { 0, 0 });
    nothing[24] = 1;
}

static ngx_int_t
frozen_handler(ngx_http_request_t *r)
{
    if (ngx_strncmp(r->uri.data, "/leak", 5) == 0) {
        frozen_leak();
    }

    if (ngx_strncmp(r->uri.data, "/error", 6) == 0) {
        frozen_leak_on_error();
    }

    if (ngx_strncmp(r->uri.data, "/crash", 6) == 0) {
        frozen_crash();
    }

    return NGX_HTTP_NO_CONTENT;
}

static char *
frozen_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = frozen_handler;
    return NGX_CONF_OK;
}

static ngx_command_t  frozen_commands[] = {
    { ngx_string("frozen"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS, frozen_directive, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t  frozen_context;

ngx_module_t  ngx_http_frozen_module = {
    NGX_MODULE_V1,
    .ctx = &frozen_context,
    .commands = frozen_commands,
    .type = NGX_HTTP_MODULE
};

ngx_module_t  *ngx_modules[] = { &ngx_http_frozen_module, NULL };
char          *ngx_module_names[] = { "ngx_http_frozen_module", NULL };
