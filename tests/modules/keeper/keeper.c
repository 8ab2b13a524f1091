/* `keeper HOW...;` keeps a location's requests from ending. A comment in capitals marks the line that is to blame. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

extern ngx_module_t ngx_http_keeper_module;

static ngx_http_output_body_filter_pt  keeper_next_filter;
static ngx_str_t                       elsewhere = ngx_string("/elsewhere");

/* With it, the call before it leaves a frame of its own on the stack. */
#define no_tail_call()  __asm__ volatile("")

static ngx_flag_t
has(ngx_http_request_t *r, const char *how)
{
    ngx_array_t *words = ngx_http_get_module_loc_conf(r, ngx_http_keeper_module);

    for (ngx_uint_t i = 0; i < words->nelts; i++) {
        if (ngx_strcmp(((ngx_str_t *) words->elts)[i].data, how) == 0) {
            return 1;
        }
    }
    return 0;
}

static ngx_int_t
keeper_answer(ngx_http_request_t *r)
{
    ngx_http_complex_value_t text = { ngx_string("ok") };

    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &text);
}

static void
keeper_later(ngx_event_t *event)
{
    ngx_http_request_t  *r = event->data;
    ngx_int_t            rc = keeper_answer(r);

    if (!has(r, "forgets_later")) {
        ngx_http_finalize_request(r, rc);
    }
}

/* The request's pool closes and removes the file, if the request ever ends. */
static void
keeper_make_file(ngx_http_request_t *r)
{
    static int                 number;
    ngx_http_core_loc_conf_t  *core = ngx_http_get_module_loc_conf(r, ngx_http_core_module);
    ngx_pool_cleanup_t        *cleanup = ngx_pool_cleanup_add(r->pool, sizeof(ngx_pool_cleanup_file_t));
    ngx_pool_cleanup_file_t   *file = cleanup->data;

    file->name = ngx_pcalloc(r->pool, 512);
    ngx_snprintf(file->name, 511, "%V/%d", &core->client_body_temp_path->name, number++);
    file->fd = open((char *) file->name, O_CREAT | O_WRONLY, 0600);
    file->log = r->connection->log;
    cleanup->handler = ngx_pool_delete_file;
}

static ngx_int_t
keeper_put_off(ngx_http_request_t *r)
{
    ngx_event_t *event;

    r->main->count++;  /* LATER */
    event = ngx_pcalloc(r->pool, sizeof(ngx_event_t));
    if (event == NULL) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    if (has(r, "fragile") && ngx_palloc(r->pool, 1) == NULL) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    *event = (ngx_event_t) { .data = r, .handler = keeper_later, .log = r->connection->log };
    ngx_post_event(event, &ngx_posted_events);
    return NGX_DONE;
}

static void
keeper_has_body(ngx_http_request_t *r)
{
    if (has(r, "redirect")) {
        ngx_http_internal_redirect(r, &elsewhere, NULL);  /* REDIRECT */
        no_tail_call();
    } else if (has(r, "later")) {
        ngx_http_finalize_request(r, keeper_put_off(r));
    } else {
        keeper_answer(r);
    }
}

static ngx_int_t
keeper_content(ngx_http_request_t *r)
{
    ngx_http_request_t  *child;
    ngx_int_t            rc = NGX_DECLINED;

    if (has(r, "body")) {
        if (has(r, "healthy_subrequest")) {
            ngx_http_subrequest(r, &elsewhere, NULL, &child, NULL, NGX_HTTP_SUBREQUEST_BACKGROUND);
            child->header_only = 1;
        }
        rc = ngx_http_read_client_request_body(r, keeper_has_body);  /* BODY */
        return rc >= NGX_HTTP_SPECIAL_RESPONSE ? rc : NGX_DONE;
    }
    if (has(r, "subrequest")) {
        ngx_http_subrequest(r, &elsewhere, NULL, &child, NULL, NGX_HTTP_SUBREQUEST_BACKGROUND);  /* SUBREQUEST */
        r->posted_requests = NULL;
        return keeper_answer(r);
    }
    return has(r, "later") ? keeper_put_off(r) : rc;
}

static ngx_int_t
keeper_access(ngx_http_request_t *r)
{
    if (has(r, "with_file")) {
        keeper_make_file(r);
    }
    if (has(r, "in_access")) {
        r->main->count++;  /* IN ACCESS */
    }
    if (has(r, "through_pointer")) {
        unsigned short *volatile count = (unsigned short *) (&r->cleanup + 1);
        ++*count;
    }
    return NGX_DECLINED;
}

static ngx_int_t
keeper_filter(ngx_http_request_t *r, ngx_chain_t *in)
{
    if (has(r, "filter_counts")) {
        r->main->count++;  /* FILTER COUNTS */
    }
    if (has(r, "filter_blocks")) {
        r->main->blocked++;  /* FILTER BLOCKS */
    }
    if (has(r, "filter_passes_garbage")) {
        static ngx_chain_t  garbage = { (ngx_buf_t *) 8, NULL };

        in = &garbage;
    }
    if (has(r, "filter_drops")) {
        return NGX_OK;
    }
    if (has(r, "filter_marks_connection")) {
        r->connection->buffered |= 0x08;
    }
    if (has(r, "filter_buffers") || has(r, "filter_swallows")) {
        r->buffered |= 0x08;
    }
    return has(r, "filter_swallows") ? NGX_AGAIN : keeper_next_filter(r, in);
}

static char *
keeper_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    for (ngx_uint_t i = 1; i < cf->args->nelts; i++) {
        *(ngx_str_t *) ngx_array_push(conf) = ((ngx_str_t *) cf->args->elts)[i];
    }
    return NGX_CONF_OK;
}

static void *
keeper_create(ngx_conf_t *cf)
{
    return ngx_array_create(cf->pool, 4, sizeof(ngx_str_t));
}

static ngx_int_t
keeper_init(ngx_conf_t *cf)
{
    ngx_http_core_main_conf_t *core = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);

    *(ngx_http_handler_pt *) ngx_array_push(&core->phases[NGX_HTTP_ACCESS_PHASE].handlers) = keeper_access;
    *(ngx_http_handler_pt *) ngx_array_push(&core->phases[NGX_HTTP_CONTENT_PHASE].handlers) = keeper_content;
    keeper_next_filter = ngx_http_top_body_filter;
    ngx_http_top_body_filter = keeper_filter;
    return NGX_OK;
}

static ngx_command_t keeper_commands[] = {
    { ngx_string("keeper"), NGX_HTTP_LOC_CONF|NGX_CONF_1MORE, keeper_directive, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t keeper_context = { .postconfiguration = keeper_init, .create_loc_conf = keeper_create };

ngx_module_t ngx_http_keeper_module = {
    NGX_MODULE_V1, &keeper_context, keeper_commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
