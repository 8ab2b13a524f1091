/* `leaky_fetch PORT EXIT;` asks memcached for a key, and forgets to free its buffer on that one way out. */

#include "leaky.h"

#define FETCH_BUFFER   256
#define FETCH_TIMEOUT  60000
#define FETCH_TRAILER  "\r\nEND\r\n"

typedef enum {
    FETCH_NEVER, FETCH_SERVED, FETCH_SPLIT, FETCH_REFUSED, FETCH_RESET, FETCH_CLOSED, FETCH_TIMED_OUT,
    FETCH_CUT_HEAD, FETCH_CUT_BODY, FETCH_BAD_HEAD, FETCH_BAD_TRAILER, FETCH_IDLE_CLOSED, FETCH_CLIENT_LEFT
} fetch_exit_e;

static const char  *fetch_exits[] = {
    "none", "served", "split", "refused", "reset", "closed", "timeout",
    "cut_head", "cut_body", "bad_head", "bad_trailer", "idle_closed", "client_left", NULL
};

typedef struct {
    struct sockaddr_in   address;
    fetch_exit_e         forgets;
    struct fetch_link_s *idle;          /* the one connection that is kept between requests */
} fetch_conf_t;

/* A connection to the upstream. */
typedef struct fetch_link_s {
    fetch_conf_t        *conf;
    ngx_connection_t    *connection;
    ngx_http_request_t  *request;       /* NULL while it is idle */
    char                *buffer;
    size_t               received;
    ngx_uint_t           reads;
    ngx_flag_t           asked;
} fetch_link_t;

extern ngx_module_t  ngx_http_leaky_fetch_module;

static void
fetch_close(fetch_link_t *link, fetch_exit_e how)
{
    if (link->connection) {
        ngx_close_connection(link->connection);
    }

    if (how != link->conf->forgets || !leaky_afford(FETCH_BUFFER)) {
        free(link->buffer);
    }

    free(link);
}

static void
fetch_finish(fetch_link_t *link, fetch_exit_e how)
{
    ngx_http_request_t  *r = link->request;
    ngx_connection_t    *client = r->connection;
    ngx_flag_t           served = how == FETCH_SERVED || how == FETCH_SPLIT;

    ngx_http_set_ctx(r, NULL, ngx_http_leaky_fetch_module);

    if (served && how != link->conf->forgets && link->conf->idle == NULL) {
        ngx_del_timer(link->connection->read);
        link->connection->idle = 1;
        link->request = NULL;
        link->conf->idle = link;
    } else {
        fetch_close(link, how);
    }

    ngx_http_finalize_request(r, served ? NGX_HTTP_NO_CONTENT
                                 : how == FETCH_TIMED_OUT ? NGX_HTTP_GATEWAY_TIME_OUT : NGX_HTTP_BAD_GATEWAY);
    ngx_http_run_posted_requests(client);
}

/* FETCH_NEVER while the reply is not whole. */
static fetch_exit_e
fetch_judge(fetch_link_t *link)
{
    char    *body = memchr(link->buffer, '\n', link->received);
    size_t   length;

    if (body == NULL) {
        return link->received == FETCH_BUFFER - 1 ? FETCH_BAD_HEAD : FETCH_NEVER;
    }

    if (sscanf(link->buffer, "VALUE key 0 %zu", &length) != 1) {
        return FETCH_BAD_HEAD;
    }

    if (link->received - (size_t) (++body - link->buffer) < length + strlen(FETCH_TRAILER)) {
        return FETCH_NEVER;
    }

    return strcmp(body + length, FETCH_TRAILER) ? FETCH_BAD_TRAILER : link->reads > 1 ? FETCH_SPLIT : FETCH_SERVED;
}

static fetch_exit_e
fetch_lost(fetch_link_t *link, int error)
{
    if (link->received) {
        return memchr(link->buffer, '\n', link->received) ? FETCH_CUT_BODY : FETCH_CUT_HEAD;
    }

    return error == ECONNREFUSED ? FETCH_REFUSED : error ? FETCH_RESET : FETCH_CLOSED;
}

static fetch_exit_e
fetch_advance(fetch_link_t *link)
{
    ngx_socket_t  fd = link->connection->fd;
    fetch_exit_e  how = FETCH_NEVER;

    if (!link->asked && send(fd, "get key\r\n", 9, 0) == -1) {
        return errno == EAGAIN ? FETCH_NEVER : fetch_lost(link, errno);
    }

    link->asked = 1;

    while (how == FETCH_NEVER) {
        ssize_t  n = recv(fd, link->buffer + link->received, FETCH_BUFFER - 1 - link->received, 0);

        if (n <= 0) {
            return n && errno == EAGAIN ? FETCH_NEVER : fetch_lost(link, n ? errno : 0);
        }

        link->reads++;
        link->received += n;
        link->buffer[link->received] = '\0';
        how = fetch_judge(link);
    }

    return how;
}

static void
fetch_event(ngx_event_t *ev)
{
    ngx_connection_t  *c = ev->data;
    fetch_link_t      *link = c->data;
    char               byte;

    if (link->request) {
        fetch_exit_e  how = ev->timedout ? FETCH_TIMED_OUT : fetch_advance(link);

        if (how != FETCH_NEVER) {
            fetch_finish(link, how);
        }

    } else if (c->close || recv(c->fd, &byte, 1, MSG_PEEK) != -1 || errno != EAGAIN) {
        link->conf->idle = NULL;
        fetch_close(link, FETCH_IDLE_CLOSED);
    }
}

static void
fetch_request_ended(void *data)
{
    ngx_http_request_t  *r = data;
    fetch_link_t        *link = ngx_http_get_module_ctx(r, ngx_http_leaky_fetch_module);

    if (link) {
        fetch_close(link, FETCH_CLIENT_LEFT);
    }
}

static fetch_link_t *
fetch_connect(fetch_conf_t *conf)
{
    static ngx_str_t       name = ngx_string("the upstream");
    fetch_link_t          *link = calloc(1, sizeof(fetch_link_t));
    ngx_peer_connection_t  peer = {
        .sockaddr = (struct sockaddr *) &conf->address, .socklen = sizeof(conf->address), .name = &name,
        .get = ngx_event_get_peer, .log = ngx_cycle->log, .log_error = NGX_ERROR_ERR
    };

    if (link == NULL) {
        return NULL;
    }

    link->conf = conf;
    link->buffer = malloc(FETCH_BUFFER);

    ngx_int_t  rc = link->buffer ? ngx_event_connect_peer(&peer) : NGX_ERROR;

    if (rc != NGX_OK && rc != NGX_AGAIN) {
        fetch_close(link, FETCH_REFUSED);
        return NULL;
    }

    link->connection = peer.connection;
    link->connection->data = link;
    link->connection->read->handler = link->connection->write->handler = fetch_event;
    return link;
}

static ngx_int_t
fetch_handler(ngx_http_request_t *r)
{
    fetch_conf_t        *conf = ngx_http_get_module_loc_conf(r, ngx_http_leaky_fetch_module);
    ngx_http_cleanup_t  *at_end = ngx_http_cleanup_add(r, 0);

    if (at_end == NULL || ngx_http_discard_request_body(r) != NGX_OK) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    fetch_link_t  *link = conf->idle ? conf->idle : fetch_connect(conf);

    if (link == NULL) {
        return NGX_HTTP_BAD_GATEWAY;
    }

    conf->idle = NULL;
    link->request = r;
    link->received = link->reads = link->asked = link->connection->idle = 0;
    at_end->handler = fetch_request_ended;
    at_end->data = r;
    ngx_http_set_ctx(r, link, ngx_http_leaky_fetch_module);
    ngx_add_timer(link->connection->read, FETCH_TIMEOUT);
    ngx_post_event(link->connection->write, &ngx_posted_events);

    r->read_event_handler = ngx_http_test_reading;
    r->main->count++;
    return NGX_DONE;
}

static char *
fetch_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *data)
{
    fetch_conf_t              *conf = data;
    ngx_str_t                 *words = cf->args->elts;
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = fetch_handler;
    conf->address.sin_family = AF_INET;
    conf->address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    conf->address.sin_port = htons(ngx_atoi(words[1].data, words[1].len));

    while (fetch_exits[conf->forgets] && ngx_strcmp(fetch_exits[conf->forgets], words[2].data) != 0) {
        conf->forgets++;
    }

    return fetch_exits[conf->forgets] ? NGX_CONF_OK : "names no way out";
}

static void *
fetch_create_conf(ngx_conf_t *cf)
{
    return ngx_pcalloc(cf->pool, sizeof(fetch_conf_t));
}

static ngx_command_t  fetch_commands[] = {
    { ngx_string("leaky_fetch"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE2, fetch_directive, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t  fetch_context = { .create_loc_conf = fetch_create_conf };

ngx_module_t  ngx_http_leaky_fetch_module = {
    NGX_MODULE_V1,
    .ctx = &fetch_context,
    .commands = fetch_commands,
    .type = NGX_HTTP_MODULE
};
