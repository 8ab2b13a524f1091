/* Faults whose stacks are hard to get right. */

#include "leaky.h"

#include <ngx_thread_pool.h>

#define LEAKY_MAX_RING  1024

/* Stores to this keep the compiler from dropping an allocation that nothing uses. */
static void *volatile  leaky_last;

static inline __attribute__((always_inline)) void
leaky_inlined_helper(size_t size)
{
    leaky_last = malloc(size);
}

static void
leaky_plant_inlined(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (leaky_afford(rule->size)) {
        leaky_inlined_helper(rule->size);
    }
}

LEAKY_KIND(inlined, leaky_plant_inlined, .default_size = 64);

static void
leaky_plant_pipe(leaky_rule_t *rule, ngx_http_request_t *r)
{
    int  ends[2];

    if (pipe(ends) == 0) {
        close(ends[0]);
    }
}

LEAKY_KIND(pipe, leaky_plant_pipe);

static void
leaky_plant_stream(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_last = fopen(rule->path, "r");
}

LEAKY_KIND(stream, leaky_plant_stream);

static void
leaky_plant_parent(leaky_rule_t *rule, ngx_http_request_t *r)
{
    char  **parent = leaky_afford(128) ? calloc(2, sizeof(char *)) : NULL;

    if (parent) {
        parent[0] = strdup("name");
        parent[1] = strdup("value");
        leaky_last = parent;
    }
}

LEAKY_KIND(parent, leaky_plant_parent);

static void
leaky_plant_ring(leaky_rule_t *rule, ngx_http_request_t *r)
{
    static void  *ring[LEAKY_MAX_RING];
    void        **oldest = &ring[rule->seen % ngx_min(rule->size, LEAKY_MAX_RING)];

    free(*oldest);
    *oldest = malloc(64);
}

LEAKY_KIND(ring, leaky_plant_ring, .default_size = 20);

static void
leaky_work_in_thread(void *data, ngx_log_t *log)
{
    leaky_last = malloc(64);
}

static void
leaky_free_task(ngx_event_t *ev)
{
    free(ev->data);
}

static void
leaky_plant_task(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_str_t           name = ngx_string("default");
    ngx_thread_pool_t  *pool = ngx_thread_pool_get((ngx_cycle_t *) ngx_cycle, &name);
    ngx_thread_task_t  *task = pool && leaky_afford(64) ? calloc(1, sizeof(ngx_thread_task_t)) : NULL;

    if (task) {
        task->handler = leaky_work_in_thread;
        task->event.handler = leaky_free_task;
        task->event.data = task;
        task->event.log = ngx_cycle->log;
        ngx_thread_task_post(pool, task);
    }
}

LEAKY_KIND(task, leaky_plant_task);

static void
leaky_plant_null(leaky_rule_t *rule, ngx_http_request_t *r)
{
    char *volatile  nothing = NULL;

    setrlimit(RLIMIT_CORE, &(struct rlimit) { 0, 0 });
    nothing[24] = 1;
}

LEAKY_KIND(null, leaky_plant_null);

static void
leaky_plant_wild_call(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_plant_t *volatile  nobody = NULL;

    setrlimit(RLIMIT_CORE, &(struct rlimit) { 0, 0 });
    nobody(rule, r);
    leaky_last = NULL;
}

LEAKY_KIND(wild_call, leaky_plant_wild_call);

static void
leaky_plant_spin(leaky_rule_t *rule, ngx_http_request_t *r)
{
    for ( ;; ) {
        leaky_last = malloc(64);
        free(leaky_last);
    }
}

LEAKY_KIND(spin, leaky_plant_spin);
