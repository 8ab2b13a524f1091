/* The `leak` content handler: decides which rules fire, drains the body, waits and answers. */

#include "leaky.h"

#define LEAKY_PERIOD_MS  60000

static void leaky_fire(leaky_rule_t *rule, ngx_http_request_t *r);

typedef struct {
    ngx_http_request_t  *request;
    ngx_array_t         *rules;
    ngx_event_t          delay;
    ngx_flag_t           replied;
} leaky_exchange_t;

static ngx_flag_t
leaky_at_descriptor_limit(void)
{
    int  fd = open("/dev/null", O_RDONLY);

    if (fd == -1) {
        return ngx_errno == NGX_EMFILE;
    }

    close(fd);
    return 0;
}

static void
leaky_period_over(ngx_event_t *ev)
{
    leaky_rule_t  *rule = (leaky_rule_t *) ((u_char *) ev - offsetof(leaky_rule_t, period));

    if (rule->saw_request) {
        rule->saw_request = 0;
        leaky_fire(rule, NULL);
    }

    ev->cancelable = 1;
    leaky_start_timer(ev, leaky_period_over, LEAKY_PERIOD_MS);
}

static ngx_flag_t
leaky_matches_on_arrival(leaky_rule_t *rule, ngx_http_request_t *r)
{
    switch (rule->on) {
    case LEAKY_ON_ABORT:
        return 0;
    case LEAKY_ON_POST:
        return r->method == NGX_HTTP_POST;
    case LEAKY_ON_PRESSURE:
        return leaky_at_descriptor_limit();
    case LEAKY_ON_PERIOD:
        if (!rule->period.timer_set) {
            leaky_period_over(&rule->period);
        }

        rule->saw_request = 1;
        return 0;
    default:
        return 1;
    }
}

static void
leaky_plant_at_close(void *data)
{
    leaky_rule_t  *rule = data;

    rule->kind->plant(rule, NULL);
}

static void
leaky_fire(leaky_rule_t *rule, ngx_http_request_t *r)
{
    rule->seen++;

    if (rule->seen % rule->every || rule->seen > rule->first || rule->seen < rule->after) {
        return;
    }

    if (rule->on != LEAKY_ON_PRESSURE || !rule->kind->descriptor) {
        rule->kind->plant(rule, r);
        return;
    }

    /* No descriptor is free now, so take the one that this connection gives back. */
    ngx_pool_cleanup_t  *at_close = ngx_pool_cleanup_add(r->connection->pool, 0);

    if (at_close) {
        at_close->handler = leaky_plant_at_close;
        at_close->data = rule;
    }
}

static void
leaky_end_exchange(void *data)
{
    leaky_exchange_t  *exchange = data;
    leaky_rule_t      *rules = exchange->rules->elts;

    if (exchange->delay.timer_set) {
        ngx_del_timer(&exchange->delay);
    }

    if (exchange->replied || !exchange->request->connection->error) {
        return;
    }

    for (ngx_uint_t i = 0; i < exchange->rules->nelts; i++) {
        if (rules[i].on == LEAKY_ON_ABORT) {
            leaky_fire(&rules[i], exchange->request);
        }
    }
}

static void
leaky_reply(leaky_exchange_t *exchange)
{
    ngx_http_request_t        *r = exchange->request;
    ngx_str_t                  type = ngx_string("text/plain");
    ngx_http_complex_value_t   body = { .value = ngx_string("ok\n") };
    ngx_int_t                  rc = ngx_http_send_response(r, NGX_HTTP_OK, &type, &body);

    exchange->replied = rc != NGX_ERROR;
    ngx_http_finalize_request(r, rc);
}

static void
leaky_delay_over(ngx_event_t *ev)
{
    leaky_exchange_t  *exchange = (leaky_exchange_t *) ((u_char *) ev - offsetof(leaky_exchange_t, delay));
    ngx_connection_t  *c = exchange->request->connection;

    leaky_reply(exchange);
    ngx_http_run_posted_requests(c);
}

static void
leaky_reply_after_delay(ngx_http_request_t *r)
{
    leaky_exchange_t  *exchange = ngx_http_get_module_ctx(r, ngx_http_leaky_module);
    leaky_rule_t      *rules = exchange->rules->elts;
    ngx_msec_t         delay = 0;

    for (ngx_uint_t i = 0; i < exchange->rules->nelts; i++) {
        delay = ngx_max(delay, rules[i].delay);
    }

    if (delay == 0) {
        leaky_reply(exchange);
        return;
    }

    r->read_event_handler = ngx_http_test_reading;

    /* A close that arrived with the request raises no event of its own. */
    if (r->connection->read->ready) {
        ngx_post_event(r->connection->read, &ngx_posted_events);
    }

    leaky_start_timer(&exchange->delay, leaky_delay_over, delay);
}

/* Unbuffered, so that no body needs a temporary file. */
static void
leaky_drain_body(ngx_http_request_t *r)
{
    ngx_http_request_body_t  *body = r->request_body;

    while (r->reading_body) {
        for ( ; body->bufs; body->bufs = body->bufs->next) {
            body->bufs->buf->pos = body->bufs->buf->last;
        }

        ngx_int_t  rc = ngx_http_read_unbuffered_request_body(r);

        if (rc == NGX_ERROR || rc >= NGX_HTTP_SPECIAL_RESPONSE) {
            ngx_http_finalize_request(r, rc);
            return;
        }

        if (rc == NGX_AGAIN && body->bufs == NULL) {
            r->read_event_handler = leaky_drain_body;
            return;
        }
    }

    r->read_event_handler = ngx_http_block_reading;
    leaky_reply_after_delay(r);
}

ngx_int_t
leaky_leak_handler(ngx_http_request_t *r)
{
    leaky_loc_conf_t    *location = ngx_http_get_module_loc_conf(r, ngx_http_leaky_module);
    leaky_rule_t        *rules = location->rules->elts;
    ngx_http_cleanup_t  *at_end = ngx_http_cleanup_add(r, sizeof(leaky_exchange_t));

    if (at_end == NULL || leaky_fault_is_due()) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    leaky_exchange_t  *exchange = at_end->data;

    *exchange = (leaky_exchange_t) { .request = r, .rules = location->rules };
    at_end->handler = leaky_end_exchange;
    ngx_http_set_ctx(r, exchange, ngx_http_leaky_module);

    for (ngx_uint_t i = 0; i < location->rules->nelts; i++) {
        if (leaky_matches_on_arrival(&rules[i], r)) {
            leaky_fire(&rules[i], r);
        }
    }

    r->request_body_no_buffering = 1;

    ngx_int_t  rc = ngx_http_read_client_request_body(r, leaky_drain_body);

    return rc >= NGX_HTTP_SPECIAL_RESPONSE ? rc : NGX_DONE;
}
