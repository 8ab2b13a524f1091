/* `leaky_filter BUG` and `leaky_watch FILE`: bugs of a filter, which only some shape of traffic sets off. */

#include "leaky.h"

#define LEAKY_BLOCK         64
#define LEAKY_LARGE_REPLY   (100 << 10)
/* No flag of nginx's own filters has this value. */
#define LEAKY_BUFFERED      0x40

enum {
    LEAKY_HEALTHY = 1, LEAKY_AGAIN, LEAKY_SUBREQUEST, LEAKY_REDIRECT, LEAKY_SECOND_WORKER,
    LEAKY_SHORT, LEAKY_LONG, LEAKY_ENDLESS, LEAKY_MISLABELLED, LEAKY_SILENT, LEAKY_STALLED,
    LEAKY_HOARDS_REPLY, LEAKY_HOARDS_UPLOAD
};

static ngx_conf_enum_t  leaky_filter_bugs[] = {
    { ngx_string("none"), LEAKY_HEALTHY },
    { ngx_string("again"), LEAKY_AGAIN },
    { ngx_string("subrequest"), LEAKY_SUBREQUEST },
    { ngx_string("redirect"), LEAKY_REDIRECT },
    { ngx_string("second_worker"), LEAKY_SECOND_WORKER },
    { ngx_string("short"), LEAKY_SHORT },
    { ngx_string("long"), LEAKY_LONG },
    { ngx_string("endless"), LEAKY_ENDLESS },
    { ngx_string("mislabelled"), LEAKY_MISLABELLED },
    { ngx_string("silent"), LEAKY_SILENT },
    { ngx_string("stalled"), LEAKY_STALLED },
    { ngx_string("hoards_reply"), LEAKY_HOARDS_REPLY },
    { ngx_string("hoards_upload"), LEAKY_HOARDS_UPLOAD },
    { ngx_null_string, 0 }
};

typedef struct {
    ngx_uint_t   bug;
    ngx_str_t    watched;           /* the file of leaky_watch */
    time_t       watched_time;
    time_t       period;            /* of leaky_refresh */
    time_t       looked;
} leaky_filter_conf_t;

extern ngx_module_t  ngx_http_leaky_filter_module;

static ngx_flag_t                        leaky_is_filtering;
static ngx_http_output_header_filter_pt  leaky_next_header_filter;
static ngx_http_output_body_filter_pt    leaky_next_body_filter;
static ngx_http_request_body_filter_pt   leaky_next_upload_filter;

static ngx_uint_t
leaky_bug_of(ngx_http_request_t *r)
{
    leaky_filter_conf_t  *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_filter_module);

    return location->bug;
}

/* As a module does that reads its file again, and forgets to free what it had read before. */
static void
leaky_read_if_changed(ngx_http_request_t *r)
{
    leaky_filter_conf_t  *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_filter_module);
    struct stat           status;

    if (location->watched.len == 0 || ngx_time() < location->looked + location->period) {
        return;
    }

    location->looked = ngx_time();

    if (stat((char *) location->watched.data, &status) == 0 && status.st_mtime > location->watched_time) {
        location->watched_time = status.st_mtime;
        leaky_lose_block(LEAKY_BLOCK, 0);
    }
}

static ngx_flag_t
leaky_is_json(ngx_http_request_t *r)
{
    ngx_str_t  *type = &r->headers_out.content_type;

    return type->len >= 16 && ngx_strncmp(type->data, "application/json", 16) == 0;
}

static ngx_int_t
leaky_label_as_gzip(ngx_http_request_t *r)
{
    ngx_table_elt_t  *header = ngx_list_push(&r->headers_out.headers);

    if (header == NULL) {
        return NGX_ERROR;
    }

    *header = (ngx_table_elt_t) { .hash = 1, .key = ngx_string("Content-Encoding"), .value = ngx_string("gzip") };
    return NGX_OK;
}

static ngx_int_t
leaky_header_filter(ngx_http_request_t *r)
{
    ngx_uint_t  bug = leaky_bug_of(r);
    ngx_flag_t  is_large = r->headers_out.content_length_n > LEAKY_LARGE_REPLY && r->headers_in.range == NULL;

    leaky_read_if_changed(r);

    if ((bug == LEAKY_SUBREQUEST && r != r->main) || (bug == LEAKY_SECOND_WORKER && ngx_worker == 1)) {
        leaky_lose_block(LEAKY_BLOCK, 0);
    }

    /* A rewrite to the index file is internal too, but it comes from this same location. */
    if (bug == LEAKY_REDIRECT && r == r->main && r->uri_changes < NGX_HTTP_MAX_URI_CHANGES) {
        leaky_lose_block(LEAKY_BLOCK, 0);
    }

    if (bug == LEAKY_SILENT && r->method == NGX_HTTP_HEAD) {
        return NGX_ERROR;
    }

    if (bug == LEAKY_MISLABELLED && leaky_is_json(r) && leaky_label_as_gzip(r) != NGX_OK) {
        return NGX_ERROR;
    }

    if (bug == LEAKY_SHORT && is_large) {
        r->headers_out.content_length_n++;
    }

    if (bug == LEAKY_LONG && is_large) {
        r->headers_out.content_length_n--;
    }

    if ((bug == LEAKY_ENDLESS || bug == LEAKY_STALLED) && is_large) {
        ngx_http_clear_content_length(r);
        ngx_http_set_ctx(r, r, ngx_http_leaky_filter_module);
    }

    return leaky_next_header_filter(r);
}

/* The pool keeps each copy until the request ends. */
static void
leaky_hoard(ngx_http_request_t *r, ngx_chain_t *in)
{
    for ( ; in; in = in->next) {
        size_t  size = ngx_buf_size(in->buf);

        if (size && leaky_afford(size)) {
            ngx_pcalloc(r->pool, size);
        }
    }
}

static ngx_flag_t
leaky_swallow_end(ngx_chain_t *in)
{
    for ( ; in; in = in->next) {
        if (in->buf->last_buf) {
            in->buf->last_buf = 0;
            in->buf->flush = 1;
            return 1;
        }
    }

    return 0;
}

static ngx_int_t
leaky_body_filter(ngx_http_request_t *r, ngx_chain_t *in)
{
    ngx_uint_t  bug = leaky_bug_of(r);

    if (bug == LEAKY_HOARDS_REPLY) {
        leaky_hoard(r, in);
    }

    if (ngx_http_get_module_ctx(r, ngx_http_leaky_filter_module) && leaky_swallow_end(in) && bug == LEAKY_STALLED) {
        r->connection->buffered |= LEAKY_BUFFERED;
    }

    if ((r->connection->buffered & LEAKY_BUFFERED) && in == NULL && r->out == NULL) {
        return NGX_AGAIN;
    }

    ngx_int_t  rc = leaky_next_body_filter(r, in);

    if (bug == LEAKY_AGAIN && rc == NGX_AGAIN) {
        leaky_lose_block(LEAKY_BLOCK, 0);
    }

    return rc;
}

static ngx_int_t
leaky_upload_filter(ngx_http_request_t *r, ngx_chain_t *in)
{
    if (leaky_bug_of(r) == LEAKY_HOARDS_UPLOAD) {
        leaky_hoard(r, in);
    }

    return leaky_next_upload_filter(r, in);
}

/* Without one of its directives, no frame of this file is on the stacks that other tests look at. */
static ngx_int_t
leaky_join_filters(ngx_conf_t *cf)
{
    if (leaky_is_filtering) {
        leaky_next_header_filter = ngx_http_top_header_filter;
        ngx_http_top_header_filter = leaky_header_filter;
        leaky_next_body_filter = ngx_http_top_body_filter;
        ngx_http_top_body_filter = leaky_body_filter;
        leaky_next_upload_filter = ngx_http_top_request_body_filter;
        ngx_http_top_request_body_filter = leaky_upload_filter;
    }

    return NGX_OK;
}

static char *
leaky_filter(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_is_filtering = 1;
    return ngx_conf_set_enum_slot(cf, cmd, conf);
}

static char *
leaky_watch(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    leaky_is_filtering = 1;
    return ngx_conf_set_str_slot(cf, cmd, conf);
}

static void *
leaky_create_filter_conf(ngx_conf_t *cf)
{
    leaky_filter_conf_t  *location = ngx_pcalloc(cf->pool, sizeof(leaky_filter_conf_t));

    if (location) {
        location->bug = NGX_CONF_UNSET_UINT;
        location->period = NGX_CONF_UNSET;
        location->watched_time = location->looked = ngx_time();
    }

    return location;
}

static char *
leaky_merge_filter_conf(ngx_conf_t *cf, void *parent, void *child)
{
    leaky_filter_conf_t  *outer = parent, *location = child;

    if (location->bug == NGX_CONF_UNSET_UINT && location->watched.len == 0) {
        *location = *outer;
    }

    return NGX_CONF_OK;
}

static ngx_command_t  leaky_filter_commands[] = {
    { ngx_string("leaky_filter"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      leaky_filter, NGX_HTTP_LOC_CONF_OFFSET, offsetof(leaky_filter_conf_t, bug), leaky_filter_bugs },

    { ngx_string("leaky_watch"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      leaky_watch, NGX_HTTP_LOC_CONF_OFFSET, offsetof(leaky_filter_conf_t, watched), NULL },

    { ngx_string("leaky_refresh"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_sec_slot, NGX_HTTP_LOC_CONF_OFFSET, offsetof(leaky_filter_conf_t, period), NULL },

    ngx_null_command
};

static ngx_http_module_t  leaky_filter_context = {
    .postconfiguration = leaky_join_filters,
    .create_loc_conf = leaky_create_filter_conf,
    .merge_loc_conf = leaky_merge_filter_conf
};

ngx_module_t  ngx_http_leaky_filter_module = {
    NGX_MODULE_V1,
    .ctx = &leaky_filter_context,
    .commands = leaky_filter_commands,
    .type = NGX_HTTP_MODULE
};
