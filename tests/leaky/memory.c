/* Leaks of memory, and the budget that bounds them. */

#include "leaky.h"

typedef struct {
    ngx_event_t   timer;
    size_t        size;
    ngx_msec_t    hold;
} leaky_deferred_t;

static size_t  leaky_spent;

ngx_flag_t
leaky_afford(size_t size)
{
    if (size > LEAKY_BUDGET - leaky_spent) {
        return 0;
    }

    leaky_spent += size;
    return 1;
}

/* Touches every byte, and leaves text for a report to show. */
void
leaky_label(u_char *block, size_t size, const char *prefix, ngx_uint_t serial)
{
    if (block) {
        ngx_memzero(block, size);
        ngx_snprintf(block, size, "%s%ui", prefix, serial);
    }
}

void
leaky_lose_block(size_t size, ngx_uint_t serial)
{
    if (leaky_afford(size)) {
        leaky_label(malloc(size), size, "secret-", serial);
    }
}

void
leaky_fill_pool(ngx_pool_t *pool, size_t size, ngx_uint_t serial)
{
    if (leaky_afford(size)) {
        leaky_label(ngx_pnalloc(pool, size), size, "tenant=", serial);
    }
}

static ngx_pool_t *
leaky_pool_of(leaky_rule_t *rule, ngx_http_request_t *r)
{
    return rule->on == LEAKY_ON_KEEPALIVE ? r->connection->pool : ngx_cycle->pool;
}

static void
leaky_plant_cycle(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_fill_pool(leaky_pool_of(rule, r), rule->size, rule->seen);
}

static void
leaky_plant_large(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_pool_t  *pool = leaky_pool_of(rule, r);

    leaky_fill_pool(pool, ngx_max(rule->size, pool->max + 1), rule->seen);
}

static void
leaky_plant_malloc(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (rule->on == LEAKY_ON_KEEPALIVE) {
        leaky_fill_pool(r->connection->pool, rule->size, rule->seen);

    } else {
        leaky_lose_block(rule->size, rule->seen);
    }
}

static void
leaky_plant_mmap(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (leaky_afford(ngx_align(rule->size, ngx_pagesize))) {
        (void) mmap(NULL, rule->size, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0);
    }
}

static void
leaky_plant_slab(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_main_conf_t  *http = ngx_http_get_module_main_conf(r, ngx_http_leaky_module);

    leaky_label(ngx_slab_alloc((ngx_slab_pool_t *) http->zone->shm.addr, rule->size),
                rule->size, "slot-", rule->seen);
}

static void
leaky_deferred_free(ngx_event_t *timer)
{
    leaky_deferred_t  *block = (leaky_deferred_t *) timer;

    leaky_spent -= block->size;
    free(block);
}

static void
leaky_deferred_start(void *data)
{
    leaky_deferred_t  *block = data;

    block->timer.cancelable = 1;
    leaky_start_timer(&block->timer, leaky_deferred_free, block->hold);
}

static void
leaky_plant_deferred(leaky_rule_t *rule, ngx_http_request_t *r)
{
    size_t               size = sizeof(leaky_deferred_t) + rule->size;
    ngx_pool_cleanup_t  *at_request_end = ngx_pool_cleanup_add(r->pool, 0);
    leaky_deferred_t    *block = at_request_end && leaky_afford(size) ? calloc(1, size) : NULL;

    if (block) {
        block->size = size;
        block->hold = rule->hold;
        at_request_end->handler = leaky_deferred_start;
        at_request_end->data = block;
    }
}

LEAKY_KIND(cycle, leaky_plant_cycle, .default_size = 64, .pooled = 1);
LEAKY_KIND(large, leaky_plant_large, .default_size = 8192, .pooled = 1);
LEAKY_KIND(malloc, leaky_plant_malloc, .default_size = 64, .pooled = 1);
LEAKY_KIND(mmap, leaky_plant_mmap, .default_size = 4096);
LEAKY_KIND(slab, leaky_plant_slab, .default_size = 32);
LEAKY_KIND(deferred, leaky_plant_deferred, .default_size = 64);
