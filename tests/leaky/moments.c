/* Kinds that lose a block only at one moment of an HTTP/2 stream's life, or of a worker's. */

#include "leaky.h"

#include <ngx_http_v2.h>

#define LEAKY_BLOCK  64

static void
leaky_plant_second_stream(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (r->stream && r->stream->connection->processing > 1) {
        leaky_lose_block(LEAKY_BLOCK, rule->seen);
    }
}

static void
leaky_at_request_end(ngx_http_request_t *r, ngx_http_cleanup_pt handler)
{
    ngx_http_cleanup_t  *cleanup = ngx_http_cleanup_add(r, 0);

    if (cleanup) {
        cleanup->handler = handler;
        cleanup->data = r;
    }
}

/* A stream has a connection of its own, which a reset breaks while the real one lives on. */
static ngx_flag_t
leaky_was_reset(ngx_http_request_t *r)
{
    return r->stream && r->connection->error && !r->stream->connection->connection->error;
}

/* LEAKY_MOMENT(name, condition) is the kind that loses a block if `condition` holds as request `r` ends. */
#define LEAKY_MOMENT(name, condition)                                   \
    static void                                                         \
    leaky_end_##name(void *data)                                        \
    {                                                                   \
        ngx_http_request_t  *r = data;                                  \
                                                                        \
        if (condition) {                                                \
            leaky_lose_block(LEAKY_BLOCK, 0);                           \
        }                                                               \
    }                                                                   \
                                                                        \
    static void                                                         \
    leaky_plant_##name(leaky_rule_t *rule, ngx_http_request_t *r)       \
    {                                                                   \
        leaky_at_request_end(r, leaky_end_##name);                      \
    }                                                                   \
                                                                        \
    LEAKY_KIND(name, leaky_plant_##name)

LEAKY_MOMENT(reset_before_body, leaky_was_reset(r) && r->reading_body && r->request_body->received == 0);
LEAKY_MOMENT(reset_in_body, leaky_was_reset(r) && r->reading_body && r->request_body->received > 0);
LEAKY_MOMENT(reset_in_handler, leaky_was_reset(r) && !r->reading_body && !r->header_sent);
LEAKY_MOMENT(reset_in_reply, leaky_was_reset(r) && r->header_sent);

static void
leaky_end_while_exiting(void *data)
{
    leaky_main_conf_t  *http = ngx_http_get_module_main_conf((ngx_http_request_t *) data, ngx_http_leaky_module);

    if (ngx_exiting && http->zone) {
        ngx_slab_alloc((ngx_slab_pool_t *) http->zone->shm.addr, LEAKY_BLOCK);
    }
}

static void
leaky_plant_slab_while_exiting(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_at_request_end(r, leaky_end_while_exiting);
}

LEAKY_KIND(second_stream, leaky_plant_second_stream);
LEAKY_KIND(slab_while_exiting, leaky_plant_slab_while_exiting);
