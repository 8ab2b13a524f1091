/* Ways to go wrong that are not leaks, and the faults that the probe arms. */

#include "leaky.h"

#include <sys/prctl.h>

static struct {
    ngx_str_t   key;
    ngx_uint_t  requests_left;
} leaky_faults[] = {
    { ngx_string("fault_slab"), 0 },
    { ngx_string("fault_palloc"), 0 },
    { ngx_string("fault_tempfile"), 0 },
    { ngx_string("fault_accept"), 0 }
};

#define LEAKY_FAULTS  (sizeof(leaky_faults) / sizeof(leaky_faults[0]))

void
leaky_arm_faults(ngx_http_request_t *r)
{
    ngx_str_t  value;

    for (ngx_uint_t i = 0; i < LEAKY_FAULTS; i++) {
        if (ngx_http_arg(r, leaky_faults[i].key.data, leaky_faults[i].key.len, &value) == NGX_OK) {
            ngx_int_t  nth = ngx_atoi(value.data, value.len);

            leaky_faults[i].requests_left = ngx_max(nth, 0);
        }
    }
}

ngx_flag_t
leaky_fault_is_due(void)
{
    ngx_flag_t  due = 0;

    for (ngx_uint_t i = 0; i < LEAKY_FAULTS; i++) {
        if (leaky_faults[i].requests_left && --leaky_faults[i].requests_left == 0) {
            due = 1;
        }
    }

    return due;
}

static void
leaky_plant_crash(leaky_rule_t *rule, ngx_http_request_t *r)
{
    /* valgrind heeds only the limit, and a core pattern that is a pipe heeds only the flag. */
    setrlimit(RLIMIT_CORE, &(struct rlimit) { 0, 0 });
    prctl(PR_SET_DUMPABLE, 0);

    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

static void
leaky_plant_use_after_free(leaky_rule_t *rule, ngx_http_request_t *r)
{
    /* Both are volatile, or the compiler or valgrind would drop the read. */
    static volatile u_char   sink __attribute__((unused));
    u_char *volatile         block = calloc(1, 64);

    if (block) {
        free(block);
        sink = block[32];
    }
}

static void
leaky_plant_alert(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_log_error(NGX_LOG_ALERT, r->connection->log, 0, "leaky: planted alert");
}

static void
leaky_plant_hang(leaky_rule_t *rule, ngx_http_request_t *r)
{
    for ( ;; ) {
        pause();
    }
}

/* As a filter does whose chain of buffers has become a circle. */
static void
leaky_plant_devour(leaky_rule_t *rule, ngx_http_request_t *r)
{
    for ( ;; ) {
        leaky_lose_block(64 << 10, rule->seen);
    }
}

static void
leaky_ignore_clients(ngx_event_t *ev)
{
    if (ev->active) {
        ngx_del_event(ev, NGX_READ_EVENT, NGX_DISABLE_EVENT);
    }
}

static void
leaky_plant_deaf(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_listening_t  *listening = ngx_cycle->listening.elts;

    /* The timer that resumes accepting after EMFILE calls this same handler. */
    for (ngx_uint_t i = 0; i < ngx_cycle->listening.nelts; i++) {
        if (listening[i].connection) {
            listening[i].connection->read->handler = leaky_ignore_clients;
        }
    }
}

/* The first finalize frees the request. nginx makes the second with what we return, when our frame is gone. */
ngx_int_t
leaky_finalize_twice_handler(ngx_http_request_t *r)
{
    ngx_str_t                  type = ngx_string("text/plain");
    ngx_http_complex_value_t   body = { .value = ngx_string("ok\n") };
    ngx_int_t                  rc = ngx_http_send_response(r, NGX_HTTP_OK, &type, &body);

    setrlimit(RLIMIT_CORE, &(struct rlimit) { 0, 0 });
    ngx_http_finalize_request(r, rc);
    return rc;
}

LEAKY_KIND(crash, leaky_plant_crash);
LEAKY_KIND(use_after_free, leaky_plant_use_after_free);
LEAKY_KIND(alert, leaky_plant_alert);
LEAKY_KIND(hang, leaky_plant_hang);
LEAKY_KIND(devour, leaky_plant_devour);
LEAKY_KIND(deaf, leaky_plant_deaf);
