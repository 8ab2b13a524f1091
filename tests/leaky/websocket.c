/* `leaky_websocket MOMENT;` accepts a WebSocket, answers pings, and loses a block at that moment of it. */

#include "leaky.h"

#include <ngx_sha1.h>

#define LEAKY_FRAME_MAX  4096

enum { LEAKY_TEXT = 1, LEAKY_BINARY = 2, LEAKY_CLOSE = 8, LEAKY_PING = 9 };

typedef struct {
    size_t  filled;
    u_char  bytes[LEAKY_FRAME_MAX];
} leaky_frames_t;

static void
leaky_reach(ngx_http_request_t *r, const char *moment)
{
    leaky_loc_conf_t  *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_module);

    if (ngx_strcmp(location->websocket_moment, moment) == 0) {
        leaky_lose_block(64, 0);
    }
}

/* The size of the first frame, or 0 until all of it has come. A client's frames are masked. */
static size_t
leaky_whole_frame(leaky_frames_t *frames)
{
    size_t  length = frames->bytes[1] & 0x7f;
    size_t  size = length < 126 ? 6 + length : 8 + (size_t) (frames->bytes[2] << 8 | frames->bytes[3]);

    return frames->filled >= size ? size : 0;
}

static void
leaky_read_frames(ngx_http_request_t *r)
{
    ngx_connection_t  *c = r->connection;
    leaky_frames_t    *frames = ngx_http_get_module_ctx(r, ngx_http_leaky_module);
    ssize_t            n;

    while ((n = c->recv(c, frames->bytes + frames->filled, LEAKY_FRAME_MAX - frames->filled)) > 0) {
        frames->filled += n;

        for (size_t size; (size = leaky_whole_frame(frames)); ) {
            int  opcode = frames->bytes[0] & 0x0f;

            frames->filled -= size;
            ngx_memmove(frames->bytes, frames->bytes + size, frames->filled);

            if (opcode == LEAKY_TEXT || opcode == LEAKY_BINARY) {
                leaky_reach(r, "message");

            } else if (opcode == LEAKY_PING) {
                c->send(c, (u_char *) "\x8a\x00", 2);

            } else if (opcode == LEAKY_CLOSE) {
                leaky_reach(r, "close");
                c->send(c, (u_char *) "\x88\x00", 2);
                ngx_http_finalize_request(r, NGX_ERROR);
                return;
            }
        }
    }

    if (n != NGX_AGAIN) {
        leaky_reach(r, "abort");
        ngx_http_finalize_request(r, NGX_ERROR);
    }
}

static ngx_table_elt_t *
leaky_websocket_key(ngx_http_request_t *r)
{
    for (ngx_list_part_t *part = &r->headers_in.headers.part; part; part = part->next) {
        ngx_table_elt_t  *headers = part->elts;

        for (ngx_uint_t i = 0; i < part->nelts; i++) {
            if (ngx_strcasecmp(headers[i].key.data, (u_char *) "Sec-WebSocket-Key") == 0) {
                return &headers[i];
            }
        }
    }

    return NULL;
}

static ngx_int_t
leaky_websocket_handler(ngx_http_request_t *r)
{
    ngx_table_elt_t  *key = leaky_websocket_key(r);
    leaky_frames_t   *frames = ngx_pcalloc(r->pool, sizeof(leaky_frames_t));
    u_char            digest[20], encoded[28], head[160];
    ngx_str_t         plain = { sizeof(digest), digest }, accept = { 0, encoded };
    ngx_sha1_t        sha1;

    if (key == NULL || frames == NULL) {
        return NGX_HTTP_BAD_REQUEST;
    }

    ngx_sha1_init(&sha1);
    ngx_sha1_update(&sha1, key->value.data, key->value.len);
    ngx_sha1_update(&sha1, "258EAFA5-E914-47DA-95CA-C5AB0DC85B11", 36);
    ngx_sha1_final(digest, &sha1);
    ngx_encode_base64(&accept, &plain);

    u_char  *end = ngx_sprintf(head, "HTTP/1.1 101 Switching Protocols" CRLF "Upgrade: websocket" CRLF
                               "Connection: upgrade" CRLF "Sec-WebSocket-Accept: %V" CRLF CRLF, &accept);

    r->connection->send(r->connection, head, end - head);
    r->headers_out.status = NGX_HTTP_SWITCHING_PROTOCOLS;
    r->read_event_handler = leaky_read_frames;
    r->main->count++;
    ngx_http_set_ctx(r, frames, ngx_http_leaky_module);
    return NGX_DONE;
}

char *
leaky_websocket(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    leaky_loc_conf_t          *location = conf;
    ngx_str_t                 *words = cf->args->elts;

    location->websocket_moment = words[1].data;
    core->handler = leaky_websocket_handler;
    return NGX_CONF_OK;
}
