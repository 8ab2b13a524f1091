/* Memory that piles up inside something, so that the count of heap blocks hardly moves. */

#include "leaky.h"

#define LEAKY_ARENA_BLOCK  ((size_t) 1 << 20)

static ngx_flag_t
leaky_starts_over(leaky_rule_t *rule)
{
    return rule->keep && rule->seen % rule->keep == 0;
}

static void
leaky_plant_pool(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (rule->held == NULL) {
        rule->held = ngx_create_pool(NGX_DEFAULT_POOL_SIZE, ngx_cycle->log);
    }

    if (rule->held) {
        leaky_fill_pool(rule->held, rule->size, rule->seen);

        if (leaky_starts_over(rule)) {
            ngx_reset_pool(rule->held);
        }
    }
}

static void
leaky_plant_realloc(leaky_rule_t *rule, ngx_http_request_t *r)
{
    size_t   length = leaky_starts_over(rule) ? rule->size : rule->used + rule->size;
    u_char  *block = leaky_afford(rule->size) ? realloc(rule->held, length) : NULL;

    if (block) {
        ngx_memset(block + length - rule->size, 'r', rule->size);
        rule->held = block;
        rule->used = length;
    }
}

static void
leaky_plant_doubling(leaky_rule_t *rule, ngx_http_request_t *r)
{
    size_t   room = 16;
    u_char  *block;

    while (room < rule->used + rule->size) {
        room *= 2;
    }

    block = leaky_afford(2 * rule->size) ? realloc(rule->held, room) : NULL;

    if (block) {
        ngx_memset(block + rule->used, 'd', rule->size);
        rule->held = block;
        rule->used += rule->size;
    }
}

static size_t
leaky_next_piece(leaky_rule_t *rule, size_t block_size)
{
    size_t  pieces = rule->used / rule->size;

    switch (rule->from) {
    case LEAKY_FROM_END:
        return block_size - (pieces + 1) * rule->size;
    case LEAKY_FROM_BOTH:
        return pieces % 2 ? pieces / 2 * rule->size : block_size - (pieces / 2 + 1) * rule->size;
    default:
        return rule->used;
    }
}

static void
leaky_carve(leaky_rule_t *rule, void *(*take_block)(size_t size))
{
    size_t  block_size = ngx_max(LEAKY_ARENA_BLOCK, rule->size);

    if (leaky_starts_over(rule)) {
        rule->used = 0;
    }

    if (rule->held == NULL || rule->used + rule->size > block_size) {
        rule->held = leaky_afford(block_size) ? take_block(block_size) : NULL;
        rule->used = 0;
    }

    if (rule->held) {
        leaky_label((u_char *) rule->held + leaky_next_piece(rule, block_size), rule->size, "piece-", rule->seen);
        rule->used += rule->size;
    }
}

static void
leaky_plant_arena(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_carve(rule, malloc);
}

static void *
leaky_map_block(size_t size)
{
    void  *block = mmap(NULL, size, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0);

    return block == MAP_FAILED ? NULL : block;
}

static void
leaky_plant_mapped_arena(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_carve(rule, leaky_map_block);
}

static void
leaky_plant_memalign(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (leaky_afford(rule->size)) {
        leaky_label(ngx_memalign(64, rule->size, ngx_cycle->log), rule->size, "secret-", rule->seen);
    }
}

LEAKY_KIND(pool, leaky_plant_pool, .default_size = 16);
LEAKY_KIND(realloc, leaky_plant_realloc, .default_size = 1);
LEAKY_KIND(doubling, leaky_plant_doubling, .default_size = 8);
LEAKY_KIND(arena, leaky_plant_arena, .default_size = 256);
LEAKY_KIND(mapped_arena, leaky_plant_mapped_arena, .default_size = 256);
LEAKY_KIND(memalign, leaky_plant_memalign, .default_size = 100);
