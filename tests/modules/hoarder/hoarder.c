/* With `hoarder;` in a location, `GET /HOW?count=N&size=BYTES` takes so many blocks, and keeps them in that way. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>
#include <malloc.h>
#include <pthread.h>

#define MOST_BYTES  (1024L * 1024 * 1024)

typedef struct node_s  node_t;
struct node_s { node_t *next, *other; };

typedef struct { node_t *list; } shelf_t;
typedef struct { shelf_t *shelf; } hoarder_conf_t;

extern ngx_module_t ngx_http_hoarder_module;

static node_t *volatile      hoarder_list;
static node_t *volatile      hoarder_tree;
static node_t *volatile      hoarder_pins;
static node_t *volatile      hoarder_threaded;
static ngx_pool_t *volatile  hoarder_pool;
static void *volatile        hoarder_mapping;
static char *volatile        hoarder_name;
static ngx_event_t           hoarder_own_timer;

static size_t  count, size, taken;

/* Every byte is written, also malloc's padding, so a block is resident and has no stale pointer. */
static __attribute__((noinline)) void *
take(size_t bytes)
{
    u_char *block;

    taken += bytes;
    if (taken > MOST_BYTES || (block = malloc(bytes)) == NULL) {
        abort();
    }
    ngx_memset(block, 1, malloc_usable_size(block));
    ngx_memzero(block, sizeof(node_t));
    if (bytes >= 64) {
        ngx_memcpy(block + 32, "\0secret-text", 13);
    }
    __asm__ volatile("" : : "r"(block) : "memory");
    return block;
}

static node_t *
lengthened(node_t *list)
{
    for (size_t i = 0; i < count; i++) {
        node_t *node = take(size);

        node->next = list;
        list = node;
    }
    return list;
}

static node_t *
tree_of(size_t nodes)
{
    node_t *node;

    if (nodes == 0) {
        return NULL;
    }
    node = take(size);
    node->next = tree_of(nodes / 2);
    node->other = tree_of(nodes - 1 - nodes / 2);
    return node;
}

static void
release(node_t *list)
{
    for (node_t *next; list; list = next) {
        next = list->next;
        free(list);
        taken -= size;
    }
}

static void *
in_a_thread(void *unused)
{
    hoarder_threaded = lengthened(hoarder_threaded);
    return NULL;
}

static void
hoarder_never_due(ngx_event_t *event)
{
}

static void
set_timer(ngx_event_t *event)
{
    *event = (ngx_event_t) { .handler = hoarder_never_due, .log = ngx_cycle->log, .cancelable = 1 };
    ngx_add_timer(event, 3600000);
}

static void
hoard_one(const char *how, ngx_pool_t *request_pool)
{
    if (ngx_strcmp(how, "lose") == 0) {
        take(size);
    } else if (ngx_strcmp(how, "lose-pool") == 0) {
        ngx_create_pool(size, ngx_cycle->log);
    } else if (ngx_strcmp(how, "timers") == 0) {
        set_timer(take(size));
    } else if (ngx_strcmp(how, "pool") == 0) {
        hoarder_pool = hoarder_pool ? hoarder_pool : ngx_create_pool(16384, ngx_cycle->log);
        ngx_memset(ngx_palloc(hoarder_pool, size), ' ', size);
    } else if (ngx_strcmp(how, "request") == 0) {
        ngx_memset(ngx_palloc(request_pool, size), ' ', size);
    }
}

static void
hoard(const char *how, ngx_http_request_t *r)
{
    hoarder_conf_t  *conf = ngx_http_get_module_loc_conf(r, ngx_http_hoarder_module);
    pthread_t        thread;

    if (ngx_strcmp(how, "list") == 0) {
        hoarder_list = lengthened(hoarder_list);
    } else if (ngx_strcmp(how, "tree") == 0) {
        hoarder_tree = tree_of(count);
    } else if (ngx_strcmp(how, "conf") == 0) {
        conf->shelf->list = lengthened(conf->shelf->list);
    } else if (ngx_strcmp(how, "free") == 0) {
        /* The last block keeps malloc from giving the others back. */
        node_t *list = lengthened(NULL), *pin = take(size);

        pin->next = hoarder_pins;
        hoarder_pins = pin;
        release(list);
    } else if (ngx_strcmp(how, "thread") == 0) {
        pthread_create(&thread, NULL, in_a_thread, NULL);
        pthread_join(thread, NULL);
    } else if (ngx_strcmp(how, "mapping") == 0 || ngx_strcmp(how, "untouched") == 0) {
        hoarder_mapping = mmap(NULL, size, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0);
        for (size_t i = 0; i < size && i < MOST_BYTES; i += 4096) {
            volatile u_char *page = (u_char *) hoarder_mapping + i;

            if (*page == 0 && how[0] == 'm') {
                *page = 1;
            }
        }
    } else if (ngx_strcmp(how, "name") == 0) {
        /* What is left of an old pointer after a string was written over it. It leads into the conf's list. */
        hoarder_name = take(32);
        ngx_memcpy(hoarder_name, "some old", 8);
        *(char **) (hoarder_name + 8) = (char *) conf->shelf->list->next + 24;
        /* Another old pointer, in the padding after the 32 bytes, leads into the other list. */
        *(char **) (hoarder_name + malloc_usable_size(hoarder_name) - 8) = (char *) hoarder_list->next->next + 48;
    } else if (ngx_strcmp(how, "own-timer") == 0) {
        set_timer(&hoarder_own_timer);
    } else {
        for (size_t i = 0; i < count; i++) {
            hoard_one(how, r->pool);
        }
    }
}

static size_t
number(ngx_http_request_t *r, char *name)
{
    ngx_str_t value;

    return ngx_http_arg(r, (u_char *) name, ngx_strlen(name), &value) == NGX_OK ? ngx_atosz(value.data, value.len) : 1;
}

static ngx_int_t
hoarder_handler(ngx_http_request_t *r)
{
    ngx_http_complex_value_t  text = { ngx_string("ok") };
    char                      how[32] = "";

    ngx_snprintf((u_char *) how, sizeof(how) - 1, "%*s", r->uri.len - 1, r->uri.data + 1);
    count = number(r, "count");
    size = ngx_max(number(r, "size"), sizeof(node_t));
    hoard(how, r);
    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &text);
}

static char *
hoarder_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    core->handler = hoarder_handler;
    ((hoarder_conf_t *) conf)->shelf = ngx_pcalloc(cf->pool, sizeof(shelf_t));
    return NGX_CONF_OK;
}

static void *
hoarder_create(ngx_conf_t *cf)
{
    return ngx_pcalloc(cf->pool, sizeof(hoarder_conf_t));
}

static ngx_command_t hoarder_commands[] = {
    { ngx_string("hoarder"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS, hoarder_directive, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t hoarder_context = { .create_loc_conf = hoarder_create };

ngx_module_t ngx_http_hoarder_module = {
    NGX_MODULE_V1, &hoarder_context, hoarder_commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
