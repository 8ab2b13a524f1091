/* Code that is healthy until a call fails. Each kind but `careful` mishandles one failure, in a way of its own. */

#include "leaky.h"

#define LEAKY_BLOCK  48

/* The compiler would drop a block that is freed unused. */
static void *volatile  leaky_last_block;

static void *
leaky_take_block(void)
{
    return leaky_last_block = leaky_afford(LEAKY_BLOCK) ? malloc(LEAKY_BLOCK) : NULL;
}

static ngx_slab_pool_t *
leaky_slab(ngx_http_request_t *r)
{
    leaky_main_conf_t  *http = ngx_http_get_module_main_conf(r, ngx_http_leaky_module);

    return http->zone ? (ngx_slab_pool_t *) http->zone->shm.addr : NULL;
}

/* A call that fails with another errno than the real one would is our own fault, which must not go unseen. */
static void
leaky_expect_errno(int error)
{
    if (errno != error) {
        abort();
    }
}

static void
leaky_use_file(void)
{
    struct stat  status;
    u_char       byte = 0;
    int          fd = open("/dev/zero", O_RDWR);

    if (fd == -1) {
        leaky_expect_errno(EMFILE);
        return;
    }

    if (fstat(fd, &status) == -1 || read(fd, &byte, 1) == -1) {
        leaky_expect_errno(EIO);

    } else if (write(fd, &byte, 1) == -1) {
        leaky_expect_errno(ENOSPC);
    }

    close(fd);
}

static void
leaky_use_socket(void)
{
    struct sockaddr_un  nowhere = { .sun_family = AF_UNIX };
    int                 fd = socket(AF_UNIX, SOCK_STREAM, 0);

    if (fd == -1) {
        leaky_expect_errno(EMFILE);
        return;
    }

    /* With no path this fails anyway, and reaches nothing. */
    if (connect(fd, (struct sockaddr *) &nowhere, sizeof(sa_family_t)) == -1 && errno != EINVAL) {
        leaky_expect_errno(ECONNREFUSED);
    }

    close(fd);
}

static void
leaky_use_memory(ngx_http_request_t *r)
{
    ngx_slab_pool_t  *slab = leaky_slab(r);
    void             *block = leaky_take_block();

    if (block == NULL) {
        leaky_expect_errno(ENOMEM);
    }

    free(block);

    if ((block = mmap(NULL, ngx_pagesize, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANON, -1, 0)) == MAP_FAILED) {
        leaky_expect_errno(ENOMEM);

    } else {
        munmap(block, ngx_pagesize);
    }

    if (slab && (block = ngx_slab_alloc(slab, LEAKY_BLOCK))) {
        ngx_slab_free(slab, block);
    }
}

#define LEAKY_THRICE(call)  call; call; call

static void
leaky_careful(leaky_rule_t *rule, ngx_http_request_t *r)
{
    leaky_use_file();
    leaky_use_socket();
    leaky_use_memory(r);

    /* Each call is a site of its own. */
    LEAKY_THRICE(LEAKY_THRICE(LEAKY_THRICE(ngx_pcalloc(r->pool, LEAKY_BLOCK))));
}

/* Healthy: it keeps a note of each of the first few failures. */
static void
leaky_remember(leaky_rule_t *rule, ngx_http_request_t *r)
{
    static ngx_uint_t  notes;

    if (ngx_palloc(r->pool, LEAKY_BLOCK) == NULL && notes++ < 10) {
        leaky_take_block();
    }
}

static void
leaky_unchecked(leaky_rule_t *rule, ngx_http_request_t *r)
{
    volatile u_char  *unchecked = ngx_palloc(r->pool, LEAKY_BLOCK);

    unchecked[0] = 1;
}

static void
leaky_unchecked_once(leaky_rule_t *rule, ngx_http_request_t *r)
{
    static volatile u_char  *table;

    if (table == NULL) {
        table = ngx_palloc(ngx_cycle->pool, LEAKY_BLOCK);
        table[0] = 1;
    }
}

static void
leaky_poisoned(leaky_rule_t *rule, ngx_http_request_t *r)
{
    static u_char            first;
    static volatile u_char  *spare = &first;

    spare[0] = 1;
    spare = ngx_palloc(r->pool, LEAKY_BLOCK) ? &first : NULL;
}

static void
leaky_unfreed(leaky_rule_t *rule, ngx_http_request_t *r)
{
    void  *unfreed = leaky_take_block();

    if (ngx_pnalloc(r->pool, LEAKY_BLOCK) == NULL) {
        return;
    }

    free(unfreed);
}

static void
leaky_unclosed(leaky_rule_t *rule, ngx_http_request_t *r)
{
    u_char  byte;
    int     unclosed = open("/dev/zero", O_RDONLY);

    if (unclosed == -1 || read(unclosed, &byte, 1) == -1) {
        return;
    }

    close(unclosed);
}

static void
leaky_unreturned(leaky_rule_t *rule, ngx_http_request_t *r)
{
    void  *unreturned = ngx_slab_alloc(leaky_slab(r), rule->size);

    if (unreturned == NULL || ngx_pool_cleanup_add(r->pool, 0) == NULL) {
        return;
    }

    ngx_slab_free(leaky_slab(r), unreturned);
}

static void
leaky_locked(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_slab_pool_t  *slab = leaky_slab(r);

    ngx_shmtx_lock(&slab->mutex);

    void  *slot = ngx_slab_alloc_locked(slab, LEAKY_BLOCK);

    if (slot == NULL) {
        return;
    }

    ngx_slab_free_locked(slab, slot);
    ngx_shmtx_unlock(&slab->mutex);
}

static void
leaky_stuck(leaky_rule_t *rule, ngx_http_request_t *r)
{
    void *volatile  awaited = ngx_pcalloc(r->pool, LEAKY_BLOCK);

    while (awaited == NULL) { }
}

static void
leaky_unfinished(leaky_rule_t *rule, ngx_http_request_t *r)
{
    r->main->count++;

    if (ngx_palloc(r->pool, LEAKY_BLOCK) == NULL) {
        return;
    }

    r->main->count--;
}

static void
leaky_use_dead_pointer(ngx_event_t *ev)
{
    static u_char *volatile  dead;

    dead[0] = 1;
}

static void
leaky_late(leaky_rule_t *rule, ngx_http_request_t *r)
{
    static ngx_event_t  retry;

    if (ngx_palloc(r->pool, LEAKY_BLOCK) == NULL && !retry.timer_set) {
        leaky_start_timer(&retry, leaky_use_dead_pointer, 60000);
    }
}

/* For leak_on_reload, which has no request. */

static void
leaky_unchecked_at_load(leaky_rule_t *rule, ngx_http_request_t *r)
{
    volatile u_char  *unchecked_at_load = leaky_take_block();

    unchecked_at_load[0] = 1;
    free((void *) unchecked_at_load);
}

static void
leaky_unclosed_at_load(leaky_rule_t *rule, ngx_http_request_t *r)
{
    int    unclosed_at_load = open("/dev/zero", O_RDONLY);
    void  *block = leaky_take_block();

    if (block && unclosed_at_load != -1) {
        close(unclosed_at_load);
    }

    free(block);
}

LEAKY_KIND(careful, leaky_careful);
LEAKY_KIND(remember, leaky_remember);
LEAKY_KIND(unchecked, leaky_unchecked);
LEAKY_KIND(unchecked_once, leaky_unchecked_once);
LEAKY_KIND(poisoned, leaky_poisoned);
LEAKY_KIND(unfreed, leaky_unfreed);
LEAKY_KIND(unclosed, leaky_unclosed);
LEAKY_KIND(unreturned, leaky_unreturned, .default_size = 64);
LEAKY_KIND(locked, leaky_locked);
LEAKY_KIND(stuck, leaky_stuck);
LEAKY_KIND(unfinished, leaky_unfinished);
LEAKY_KIND(late, leaky_late);
LEAKY_KIND(unchecked_at_load, leaky_unchecked_at_load, .at_load = 1);
LEAKY_KIND(unclosed_at_load, leaky_unclosed_at_load, .at_load = 1);
