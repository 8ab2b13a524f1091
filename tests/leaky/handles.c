/* Leaks of things that are counted: descriptors, timers, cleanups, connections, threads, requests. */

#include "leaky.h"

#include <pthread.h>
#include <sys/eventfd.h>

#define LEAKY_STATIC_TIMERS  65536
#define LEAKY_TIMER_DUE_MS   600000
#define LEAKY_THREAD_STACK   (256 * 1024)

static void
leaky_plant_file(leaky_rule_t *rule, ngx_http_request_t *r)
{
    /* A mistyped path must not pass for a module that does not leak. */
    if (open(rule->path, O_RDONLY) == -1 && ngx_errno != NGX_EMFILE) {
        ngx_log_error(NGX_LOG_ALERT, ngx_cycle->log, ngx_errno, "leaky: cannot open \"%s\"", rule->path);
    }
}

static void
leaky_plant_socket(leaky_rule_t *rule, ngx_http_request_t *r)
{
    (void) socket(AF_INET, SOCK_STREAM, 0);
}

static void
leaky_plant_eventfd(leaky_rule_t *rule, ngx_http_request_t *r)
{
    (void) eventfd(0, 0);
}

void
leaky_start_timer(ngx_event_t *ev, ngx_event_handler_pt handler, ngx_msec_t due)
{
    /* The debug log reads a timer's data as a connection. */
    static ngx_connection_t  no_connection = { .fd = -1 };

    ev->data = &no_connection;
    ev->handler = handler;
    ev->log = ngx_cycle->log;
    ngx_add_timer(ev, due);
}

static void
leaky_forgotten_timer(ngx_event_t *ev)
{
}

static void
leaky_plant_timer(leaky_rule_t *rule, ngx_http_request_t *r)
{
    /* Static, so that the heap stays flat and only the timer count moves. */
    static ngx_event_t  events[LEAKY_STATIC_TIMERS];
    static ngx_uint_t   used;

    if (!leaky_afford(sizeof(ngx_event_t))) {
        return;
    }

    ngx_event_t  *ev = used < LEAKY_STATIC_TIMERS ? &events[used++] : calloc(1, sizeof(ngx_event_t));

    if (ev) {
        ev->cancelable = 1;
        leaky_start_timer(ev, leaky_forgotten_timer, LEAKY_TIMER_DUE_MS);
    }
}

static void
leaky_forgotten_cleanup(void *data)
{
}

static void
leaky_plant_cleanup(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (!leaky_afford(sizeof(ngx_pool_cleanup_t))) {
        return;
    }

    ngx_pool_cleanup_t  *cleanup = ngx_pool_cleanup_add(ngx_cycle->pool, 0);

    if (cleanup) {
        cleanup->handler = leaky_forgotten_cleanup;
    }
}

static void
leaky_forgotten_connection(ngx_event_t *ev)
{
}

static void
leaky_plant_connection(leaky_rule_t *rule, ngx_http_request_t *r)
{
    /* No descriptor, so that only the count of free connections moves. */
    ngx_connection_t  *c = ngx_get_connection(-1, ngx_cycle->log);

    if (c) {
        c->read->handler = leaky_forgotten_connection;
    }
}

static void *
leaky_forgotten_thread(void *data)
{
    for ( ;; ) {
        pause();
    }

    return NULL;
}

static void
leaky_plant_thread(leaky_rule_t *rule, ngx_http_request_t *r)
{
    sigset_t        all, before;
    pthread_t       thread;
    pthread_attr_t  attributes;

    if (!leaky_afford(LEAKY_THREAD_STACK)) {
        return;
    }

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, LEAKY_THREAD_STACK);

    /* The thread inherits this mask. A signal that it took would not wake the event loop. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, &attributes, leaky_forgotten_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    pthread_attr_destroy(&attributes);
}

static void
leaky_plant_request(leaky_rule_t *rule, ngx_http_request_t *r)
{
    r->main->count++;
}

LEAKY_KIND(file, leaky_plant_file, .descriptor = 1);
LEAKY_KIND(socket, leaky_plant_socket, .descriptor = 1);
LEAKY_KIND(eventfd, leaky_plant_eventfd, .descriptor = 1);
LEAKY_KIND(timer, leaky_plant_timer);
LEAKY_KIND(cleanup, leaky_plant_cleanup);
LEAKY_KIND(connection, leaky_plant_connection);
LEAKY_KIND(thread, leaky_plant_thread);
LEAKY_KIND(request, leaky_plant_request);
