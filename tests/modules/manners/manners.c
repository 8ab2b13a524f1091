/* `manners HOW...;` makes a location do these things on each request. A line with a comment in capitals is a bug. */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>
#include <ifaddrs.h>
#include <poll.h>
#include <pthread.h>

typedef struct {
    ngx_shmtx_sh_t  word;
    ngx_shmtx_t     mutex;
    ngx_atomic_t    lock;
} manners_shared_t;

extern ngx_module_t ngx_http_manners_module;

static ngx_shm_zone_t  *zones[2];
static int              early_pair[2];

#define zone(n)  ((ngx_slab_pool_t *) zones[n]->shm.addr)
#define shared   ((manners_shared_t *) zone(0)->data)
#define is(name) (ngx_strcmp(how, name) == 0)

static void
manners_use_zone(void)
{
    void *block = ngx_slab_alloc_locked(zone(0), 32);  /* SLAB */
    ngx_slab_free_locked(zone(0), block);  /* SLAB FREE */
    __asm__ volatile("");
}

static void
manners_lock(const char *how)
{
    if (is("no_lock")) {
        manners_use_zone();
    } else if (is("unlocks_early")) {
        ngx_shmtx_lock(&zone(0)->mutex);
        void *block = ngx_slab_calloc_locked(zone(0), 32);
        ngx_shmtx_unlock(&zone(0)->mutex);
        ngx_slab_free_locked(zone(0), block);  /* UNLOCKS EARLY */
    } else if (is("zone_lock") || is("other_zone_lock")) {
        ngx_shmtx_t *mutex = &zone(is("other_zone_lock"))->mutex;
        ngx_shmtx_lock(mutex);
        manners_use_zone();
        ngx_shmtx_unlock(mutex);
    } else if (is("own_mutex")) {
        ngx_shmtx_lock(&shared->mutex);
        manners_use_zone();
        ngx_slab_free(zone(0), ngx_slab_alloc(zone(0), 8));
        ngx_shmtx_unlock(&shared->mutex);
    } else if (is("own_rwlock") || is("read_lock")) {
        (is("read_lock") ? ngx_rwlock_rlock : ngx_rwlock_wlock)(&shared->lock);
        manners_use_zone();
        ngx_rwlock_unlock(&shared->lock);
    } else if (is("own_spinlock")) {
        ngx_spinlock(&shared->lock, ngx_pid, 1024);
        manners_use_zone();
        ngx_unlock(&shared->lock);
#ifdef INLINE_LOCK
    } else if (is("inline_lock") && ngx_trylock(&shared->lock)) {
        manners_use_zone();
        ngx_unlock(&shared->lock);
#endif
    }
}

/* It connects to a listener of its own. */
static void
manners_connect(int type, int mode)
{
    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    socklen_t length = sizeof(address);
    int listener = socket(AF_INET, type, 0), client = socket(AF_INET, type | mode, 0);
    struct timeval brief = { 0, 1 };
    char byte;

    bind(listener, (struct sockaddr *) &address, length);
    getsockname(listener, (struct sockaddr *) &address, &length);
    listen(listener, 1);
    connect(client, (struct sockaddr *) &address, length);  /* CONNECT */
    close(listener);
    if (type == SOCK_STREAM) {
        setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof(brief));
        recv(client, &byte, 1, 0);
    }
    close(client);
}

static void *
manners_in_thread(void *unused)
{
    usleep(1);
    return NULL;
}

static void
manners_block(ngx_http_request_t *r, const char *how)
{
    struct pollfd     ready = { early_pair[0], POLLOUT };
    struct timeval    second = { 1, 0 };
    struct addrinfo  *found;
    ngx_url_t         url = { .url = ngx_string("localhost:80") };
    fd_set            set;
    char              byte;

    FD_ZERO(&set);
    FD_SET(early_pair[0], &set);

    if (is("usleep")) {
        usleep(1);  /* USLEEP */
    } else if (is("on_head") && r->method == NGX_HTTP_HEAD) {
        usleep(2);  /* ON HEAD */
    } else if (is("on_delete") && r->method == NGX_HTTP_DELETE) {
        usleep(3);  /* ON DELETE */
    } else if (is("on_argument") && ngx_http_arg(r, (u_char *) "slowly", 6, &url.uri) == NGX_OK) {
        usleep(4);  /* ON ARGUMENT */
    } else if (is("getaddrinfo") && getaddrinfo("localhost", NULL, NULL, &found) == 0) {  /* GETADDRINFO */
        freeaddrinfo(found);
    } else if (is("gethostbyname")) {
        gethostbyname("localhost");  /* GETHOSTBYNAME */
    } else if (is("parse_url")) {
        ngx_parse_url(r->pool, &url);  /* PARSE URL */
    } else if (is("connect")) {
        manners_connect(SOCK_STREAM, 0);
    } else if (is("recv")) {
        send(early_pair[1], "a", 1, 0);
        recv(early_pair[0], &byte, 1, 0);  /* RECV */
    } else if (is("poll")) {
        poll(&ready, 1, 1000);  /* POLL */
    } else if (is("select")) {
        select(early_pair[0] + 1, NULL, &set, NULL, &second);  /* SELECT */
    } else if (is("system")) {
        system("exit");  /* SYSTEM */
    } else if (is("popen")) {
        FILE *child = popen("exit", "r");  /* POPEN */
        pclose(child);
    } else if (is("waitpid")) {
        waitpid(ngx_pid, NULL, 0);  /* WAITPID */
    }
    __asm__ volatile("");
}

static void
manners_only_seem_to_block(ngx_http_request_t *r)
{
    struct pollfd     ready = { early_pair[0], POLLIN };
    struct timeval    none = { 0, 0 };
    struct addrinfo  *found, numeric = { AI_NUMERICHOST };
    struct ifaddrs   *interfaces;
    ngx_url_t         url = { .url = ngx_string("127.0.0.1:80") };
    pthread_t         thread;
    char              byte;

    usleep(0);
    ngx_sched_yield();
    poll(&ready, 1, 0);
    select(0, NULL, NULL, NULL, &none);
    recv(early_pair[0], &byte, 1, MSG_DONTWAIT);
    waitpid(ngx_pid, NULL, WNOHANG);
    manners_connect(SOCK_STREAM, SOCK_NONBLOCK);
    manners_connect(SOCK_DGRAM, 0);
    ngx_parse_url(r->pool, &url);
    gethostbyname("127.0.0.1");
    getaddrinfo("localhost", NULL, &numeric, &found);
    if (getaddrinfo("::1", NULL, NULL, &found) == 0) {
        freeaddrinfo(found);
    }
    if (getifaddrs(&interfaces) == 0) {
        freeifaddrs(interfaces);
    }
    ready.fd = open("/dev/zero", O_RDONLY);
    poll(&ready, 1, 1000);
    read(ready.fd, &byte, 1);
    close(ready.fd);
    if (pthread_create(&thread, NULL, manners_in_thread, NULL) == 0) {
        pthread_join(thread, NULL);
    }
}

static ngx_int_t
manners_handler(ngx_http_request_t *r)
{
    ngx_array_t              *words = ngx_http_get_module_loc_conf(r, ngx_http_manners_module);
    ngx_http_complex_value_t  text = { ngx_string("ok") };

    for (ngx_uint_t i = 0; i < words->nelts; i++) {
        const char *how = (char *) ((ngx_str_t *) words->elts)[i].data;
        manners_lock(how);
        manners_block(r, how);
        if (is("harmless")) {
            manners_only_seem_to_block(r);
        }
    }
    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &text);
}

static ngx_int_t
manners_init_zone(ngx_shm_zone_t *shm_zone, void *old)
{
    ngx_slab_pool_t *pool = (ngx_slab_pool_t *) shm_zone->shm.addr;

    if (pool->data == NULL) {
        manners_shared_t *state = pool->data = ngx_slab_calloc_locked(pool, sizeof(manners_shared_t));
        return ngx_shmtx_create(&state->mutex, &state->word, NULL);
    }
    return NGX_OK;
}

static char *
manners_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    static ngx_str_t           names[] = { ngx_string("first"), ngx_string("second") };
    ngx_http_core_loc_conf_t  *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    for (ngx_uint_t i = 1; i < cf->args->nelts; i++) {
        *(ngx_str_t *) ngx_array_push(conf) = ((ngx_str_t *) cf->args->elts)[i];
    }
    for (int i = 0; i < 2; i++) {
        zones[i] = ngx_shared_memory_add(cf, &names[i], 16 * ngx_pagesize, &ngx_http_manners_module);
        zones[i]->init = manners_init_zone;
    }
    core->handler = manners_handler;
    usleep(1);
    return NGX_CONF_OK;
}

static void *
manners_create(ngx_conf_t *cf)
{
    return ngx_array_create(cf->pool, 4, sizeof(ngx_str_t));
}

static ngx_int_t
manners_init_process(ngx_cycle_t *cycle)
{
    usleep(1);
    return socketpair(AF_UNIX, SOCK_STREAM, 0, early_pair) == 0 ? NGX_OK : NGX_ERROR;
}

static ngx_command_t manners_commands[] = {
    { ngx_string("manners"), NGX_HTTP_LOC_CONF|NGX_CONF_1MORE, manners_directive, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t manners_context = { .create_loc_conf = manners_create };

ngx_module_t ngx_http_manners_module = {
    NGX_MODULE_V1, &manners_context, manners_commands, NGX_HTTP_MODULE,
    NULL, NULL, manners_init_process, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
