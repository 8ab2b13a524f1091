/* The probe document, computed inside the worker from nginx's own structs. */

#include "leaky.h"

#include <malloc.h>

#define LEAKY_UNAVAILABLE    -1
#define LEAKY_DOCUMENT_SIZE  1024       /* without the zone's name */

typedef struct {
    ngx_int_t  all, socket, file, anon, other;
} leaky_fds_t;

/* getdents64, since opendir would disturb the heap. */
static leaky_fds_t
leaky_count_fds(void)
{
    _Alignas(struct dirent64) char   entries[2048];
    struct dirent64                 *entry;
    ssize_t                          length;
    leaky_fds_t                      fds = { 0 };
    int                              dir = open("/proc/self/fd", O_RDONLY|O_DIRECTORY);

    if (dir == -1) {
        return (leaky_fds_t) {
            LEAKY_UNAVAILABLE, LEAKY_UNAVAILABLE, LEAKY_UNAVAILABLE, LEAKY_UNAVAILABLE, LEAKY_UNAVAILABLE
        };
    }

    while ((length = getdents64(dir, entries, sizeof(entries))) > 0) {
        for (ssize_t at = 0; at < length; at += entry->d_reclen) {
            char  target[16] = "";

            entry = (struct dirent64 *) (entries + at);

            if (entry->d_name[0] == '.' || atoi(entry->d_name) == dir
                || readlinkat(dir, entry->d_name, target, sizeof(target) - 1) == -1)
            {
                continue;
            }

            fds.socket += ngx_strncmp(target, "socket:", 7) == 0;
            fds.anon += ngx_strncmp(target, "anon_inode:", 11) == 0;
            fds.file += target[0] == '/';
            fds.all++;
        }
    }

    close(dir);
    fds.other = fds.all - fds.socket - fds.anon - fds.file;
    return fds;
}

static ngx_int_t
leaky_count_timers(ngx_rbtree_node_t *node)
{
    if (node == ngx_event_timer_rbtree.sentinel) {
        return 0;
    }

    return 1 + leaky_count_timers(node->left) + leaky_count_timers(node->right);
}

static ngx_int_t
leaky_smaps_field(const char *text, const char *label)
{
    const char  *line = strstr(text, label);

    return line ? atol(line + strlen(label)) : LEAKY_UNAVAILABLE;
}

static u_char *
leaky_write_smaps(u_char *p)
{
    char  text[2048] = "";
    int   fd = open("/proc/self/smaps_rollup", O_RDONLY);

    if (fd != -1) {
        (void) !read(fd, text, sizeof(text) - 1);
        close(fd);
    }

    return ngx_sprintf(p, "\"smaps\":{\"pss\":%i,\"private_dirty\":%i},",
                       leaky_smaps_field(text, "\nPss:"), leaky_smaps_field(text, "\nPrivate_Dirty:"));
}

static u_char *
leaky_write_pool(u_char *p, ngx_pool_t *pool)
{
    ngx_uint_t  used = 0, blocks = 0, large = 0, cleanups = 0;

    for (ngx_pool_t *block = pool; block; block = block->d.next) {
        size_t  header = block == pool ? sizeof(ngx_pool_t) : sizeof(ngx_pool_data_t);

        used += block->d.last - (u_char *) block - header;
        blocks++;
    }

    for (ngx_pool_large_t *entry = pool->large; entry; entry = entry->next) {
        large += entry->alloc != NULL;
    }

    for (ngx_pool_cleanup_t *entry = pool->cleanup; entry; entry = entry->next) {
        cleanups++;
    }

    return ngx_sprintf(p, "\"pool\":{\"cycle_used\":%ui,\"cycle_blocks\":%ui,\"cycle_large\":%ui,"
                          "\"cycle_cleanup\":%ui},", used, blocks, large, cleanups);
}

static u_char *
leaky_write_zone(u_char *p, ngx_shm_zone_t *zone)
{
    if (zone == NULL) {
        return ngx_sprintf(p, "\"zone\":{\"present\":false}");
    }

    ngx_slab_pool_t  *slab = (ngx_slab_pool_t *) zone->shm.addr;
    ngx_slab_stat_t   sum = { 0 };

    ngx_shmtx_lock(&slab->mutex);

    ngx_uint_t  pages_free = slab->pfree;

    for (ngx_uint_t slot = 0; slot < ngx_pagesize_shift - slab->min_shift; slot++) {
        sum.reqs += slab->stats[slot].reqs;
        sum.fails += slab->stats[slot].fails;
        sum.used += slab->stats[slot].used;
    }

    /* An allocation of whole pages starts at a page that is marked with the top bit and its length. */
    for (ngx_slab_page_t *page = slab->pages; page < slab->last; page++) {
        sum.reqs += page->slab >> 32 == 0x80000000 && page->prev == 0;
    }

    ngx_shmtx_unlock(&slab->mutex);

    p = ngx_sprintf(p, "\"zone\":{\"present\":true,\"name\":\"");
    p = (u_char *) ngx_escape_json(p, zone->shm.name.data, zone->shm.name.len);

    return ngx_sprintf(p, "\",\"size\":%uz,\"slab_pages_free\":%ui,\"slab_reqs\":%ui,\"slab_fails\":%ui,"
                          "\"slab_used\":%ui}", zone->shm.size, pages_free, sum.reqs, sum.fails, sum.used);
}

static u_char *
leaky_write_document(u_char *p, ngx_shm_zone_t *zone)
{
    leaky_fds_t  fds = leaky_count_fds();

    p = ngx_sprintf(p, "{\"flavor\":\"nginx\",\"flavor_version\":\"" NGINX_VERSION "\","
                       "\"pid\":%P,\"ppid\":%P,\"config_generation\":%ui,\"page_size\":%ui,",
                    ngx_pid, ngx_parent, leaky_generation, ngx_pagesize);
    p = ngx_sprintf(p, "\"connections\":{\"total\":%ui,\"free\":%ui},\"fds\":%i,\"timers\":%i,",
                    ngx_cycle->connection_n, ngx_cycle->free_connection_n,
                    fds.all, leaky_count_timers(ngx_event_timer_rbtree.root));
    p = ngx_sprintf(p, "\"fds_by_kind\":{\"socket\":%i,\"file\":%i,\"anon\":%i,\"other\":%i},",
                    fds.socket, fds.file, fds.anon, fds.other);
    p = leaky_write_smaps(p);
    p = leaky_write_pool(p, ngx_cycle->pool);
    p = leaky_write_zone(p, zone);

    return ngx_sprintf(p, "}\n");
}

static ngx_int_t
leaky_add_heap_header(ngx_http_request_t *r)
{
    u_char           *digits = ngx_pnalloc(r->pool, NGX_SIZE_T_LEN);
    ngx_table_elt_t  *header = digits ? ngx_list_push(&r->headers_out.headers) : NULL;

    if (header == NULL) {
        return NGX_ERROR;
    }

    *header = (ngx_table_elt_t) {
        .hash = 1,
        .key = ngx_string("X-Heap-In-Use"),
        .value = { ngx_sprintf(digits, "%uz", mallinfo2().uordblks) - digits, digits }
    };

    return NGX_OK;
}

ngx_int_t
leaky_probe_handler(ngx_http_request_t *r)
{
    if (!(r->method & (NGX_HTTP_GET|NGX_HTTP_HEAD))) {
        return NGX_HTTP_NOT_ALLOWED;
    }

    leaky_arm_faults(r);

    ngx_shm_zone_t  *zone = ngx_cycle->shared_memory.part.nelts ? ngx_cycle->shared_memory.part.elts : NULL;
    size_t           escaped_name = zone ? zone->shm.name.len * sizeof("\\u0000") : 0;
    u_char          *text = ngx_pnalloc(r->pool, LEAKY_DOCUMENT_SIZE + escaped_name);
    ngx_flag_t       wants_heap = r->args.len && ngx_strnstr(r->args.data, "mallinfo", r->args.len);

    if (text == NULL || (wants_heap && leaky_add_heap_header(r) != NGX_OK)) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    ngx_str_t                 type = ngx_string("application/json");
    ngx_http_complex_value_t  body = { .value = { leaky_write_document(text, zone) - text, text } };

    return ngx_http_send_response(r, NGX_HTTP_OK, &type, &body);
}
