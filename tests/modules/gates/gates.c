/*
 * Code that only a certain request reaches. `gates DIGITS;` answers "ok", and the gates of those numbers leak.
 * The code behind the others runs too, but frees what it takes.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

typedef struct {
    ngx_str_t   leaking, header;
    ngx_flag_t  audit;
    ngx_flag_t  quiet;
    ngx_flag_t  off;
    ngx_flag_t  tidy;
    ngx_msec_t  timeout;
} gates_conf_t;

extern ngx_module_t  ngx_http_gates_module;

static void *volatile  taken;

static ngx_str_t  cookie_name = ngx_string("ticket"), header_name = ngx_string("X-Gates-Mode");


/* The gates have numbers, since names would give a search a hint. */
static void
pass_gate(ngx_http_request_t *r, ngx_int_t gate)
{
    gates_conf_t  *conf = ngx_http_get_module_loc_conf(r, ngx_http_gates_module);

    if (ngx_strlchr(conf->leaking.data, conf->leaking.data + conf->leaking.len, '0' + gate) == NULL) {
        free(taken);
    }
}


static void
debug_gate(ngx_http_request_t *r)
{
    ngx_str_t  value;

    if (ngx_http_arg(r, (u_char *) "debug", 5, &value) == NGX_OK && value.len == 1 && value.data[0] == '1') {
        taken = malloc(16); /* gate 1 */
        pass_gate(r, 1);
    }
}


static void
header_gate(ngx_http_request_t *r, ngx_str_t *name)
{
    ngx_uint_t        i;
    ngx_table_elt_t  *h = r->headers_in.headers.part.elts;

    for (i = 0; i < r->headers_in.headers.part.nelts; i++) {
        if (h[i].key.len == name->len && ngx_strncasecmp(h[i].key.data, name->data, name->len) == 0
            && h[i].value.len == 7 && ngx_memcmp(h[i].value.data, "verbose", 7) == 0)
        {
            taken = malloc(16); /* gate 2 */
            pass_gate(r, 2);
        }
    }
}


static void
export_gate(ngx_http_request_t *r)
{
    ngx_str_t  format, limit;

    if (r->uri.len < 7 || ngx_strncmp(r->uri.data + r->uri.len - 7, "/export", 7) != 0) {
        return;
    }
    if (ngx_http_arg(r, (u_char *) "format", 6, &format) != NGX_OK
        || ngx_http_arg(r, (u_char *) "limit", 5, &limit) != NGX_OK)
    {
        return;
    }
    if (format.len == 3 && ngx_strncmp(format.data, "csv", 3) == 0 && ngx_atoi(limit.data, limit.len) > 500) {
        taken = malloc(16); /* gate 3 */
        pass_gate(r, 3);
    }
}


static void
byte_gate(ngx_http_request_t *r)
{
    u_char  *args = r->args.data;

    if (r->args.len == 3 && args[0] == 'C' && args[1] == '=' && args[2] == 'M') {
        taken = malloc(16); /* gate 4 */
        pass_gate(r, 4);
    }
}


static void
cookie_gate(ngx_http_request_t *r)
{
    ngx_str_t  value;

    if (ngx_http_parse_multi_header_lines(&r->headers_in.cookies, &cookie_name, &value) != NGX_DECLINED) {
        taken = malloc(16); /* gate 5 */
        pass_gate(r, 5);
    }
}


static void
flag_gates(ngx_http_request_t *r, gates_conf_t *conf)
{
    if (conf->audit == 1) {
        taken = malloc(16); /* gate 6 */
        pass_gate(r, 6);
    }
    if (conf->tidy == 0) {
        taken = malloc(16); /* gate 7 */
        pass_gate(r, 7);
    }
    if (conf->quiet == 1) {
        r->connection->log->action = "being quiet";
    }
}


/* Its error path leaks, which takes both the right request and a call that fails. */
static void
failing_gate(ngx_http_request_t *r)
{
    ngx_str_t  value;

    if (ngx_http_arg(r, (u_char *) "copy", 4, &value) == NGX_OK) {
        taken = malloc(16); /* gate 8 */
        if (ngx_pcalloc(r->pool, 32) == NULL) {
            pass_gate(r, 8); /* only after a failure */
            return;
        }
        free(taken);
    }
}


static void
crashing_gate(ngx_http_request_t *r)
{
    ngx_str_t  value;

    if (ngx_http_arg(r, (u_char *) "wipe", 4, &value) == NGX_OK) {
        gates_conf_t  *conf = ngx_http_get_module_loc_conf(r, ngx_http_gates_module);

        if (conf->leaking.data[0] == '9') {
            *(volatile int *) r->upstream = 0; /* gate 9 */
        }
    }
}


static ngx_int_t
gates_handler(ngx_http_request_t *r)
{
    ngx_http_complex_value_t   reply = { .value = ngx_string("ok\n") };
    gates_conf_t              *conf = ngx_http_get_module_loc_conf(r, ngx_http_gates_module);

    if (conf->off == 1) {
        return NGX_DECLINED;
    }
    debug_gate(r);
    header_gate(r, conf->header.len ? &conf->header : &header_name);
    export_gate(r);
    byte_gate(r);
    cookie_gate(r);
    flag_gates(r, conf);
    failing_gate(r);
    crashing_gate(r);
    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &reply);
}


static char *
gates_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = gates_handler; /* as the conf is read */
    return ngx_conf_set_str_slot(cf, cmd, conf);
}


static char *
gates_timeout_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_conf_log_error(NGX_LOG_NOTICE, cf, 0, "the timeout has no effect");
    return ngx_conf_set_msec_slot(cf, cmd, conf);
}


static void *
gates_create_conf(ngx_conf_t *cf)
{
    gates_conf_t  *conf = ngx_pcalloc(cf->pool, sizeof(gates_conf_t));

    if (conf != NULL) {
        conf->audit = conf->quiet = conf->off = conf->tidy = NGX_CONF_UNSET;
        conf->timeout = NGX_CONF_UNSET_MSEC;
    }
    return conf;
}


static ngx_int_t
gates_init_process(ngx_cycle_t *cycle)
{
    taken = NULL; /* as a worker starts */
    return NGX_OK;
}


static void
gates_exit_master(ngx_cycle_t *cycle)
{
    taken = cycle; /* as the master exits */
}


#define COMMAND(name, type, set, member)                                                                              \
    { ngx_string(name), NGX_HTTP_LOC_CONF|type, set, NGX_HTTP_LOC_CONF_OFFSET, offsetof(gates_conf_t, member), NULL }

static ngx_command_t  gates_commands[] = {
    COMMAND("gates", NGX_CONF_TAKE1, gates_directive, leaking),
    COMMAND("gates_header", NGX_CONF_TAKE1, ngx_conf_set_str_slot, header),
    COMMAND("gates_quiet", NGX_CONF_FLAG, ngx_conf_set_flag_slot, quiet),
    COMMAND("gates_audit", NGX_CONF_TAKE1, ngx_conf_set_flag_slot, audit),
    COMMAND("gates_disable", NGX_CONF_FLAG, ngx_conf_set_flag_slot, off),
    COMMAND("gates_tidy", NGX_CONF_FLAG, ngx_conf_set_flag_slot, tidy),
    COMMAND("gates_timeout", NGX_CONF_TAKE1, gates_timeout_directive, timeout),
    ngx_null_command
};

static ngx_http_module_t  gates_context = { .create_loc_conf = gates_create_conf };

ngx_module_t  ngx_http_gates_module = {
    NGX_MODULE_V1, &gates_context, gates_commands, NGX_HTTP_MODULE,
    NULL, NULL, gates_init_process, NULL, NULL, NULL, gates_exit_master,
    NGX_MODULE_V1_PADDING
};
