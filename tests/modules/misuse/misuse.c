/*
 * `misuse NAME;` answers each request and makes one mistake with memory. A comment such as "at: NAME" marks the line
 * that a report must name. Most of these do no visible harm in a stock nginx.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

typedef ngx_int_t (*misuse_pt)(ngx_http_request_t *r);

/* What is stored here cannot be optimized away. */
static volatile size_t  sink;
static volatile size_t  four = 4;


static ngx_int_t
reply(ngx_http_request_t *r, u_char *text, size_t length)
{
    ngx_buf_t    *b;
    ngx_int_t     rc;
    ngx_chain_t   out;

    rc = ngx_http_discard_request_body(r);
    if (rc != NGX_OK) {
        return rc;
    }

    r->headers_out.status = NGX_HTTP_OK;
    r->headers_out.content_length_n = length;
    rc = ngx_http_send_header(r);
    if (rc == NGX_ERROR || rc > NGX_OK || r->header_only) {
        return rc;
    }

    b = ngx_calloc_buf(r->pool);
    if (b == NULL) {
        return NGX_ERROR;
    }
    b->pos = text;
    b->last = text + length;
    b->memory = 1;
    b->last_buf = (r == r->main);
    b->last_in_chain = 1;
    out.buf = b;
    out.next = NULL;
    return ngx_http_output_filter(r, &out);
}


static ngx_int_t
none(ngx_http_request_t *r)
{
    return reply(r, (u_char *) "ok\n", 3);
}


static ngx_int_t
kept_for_next(ngx_http_request_t *r)
{
    static u_char  *kept;

    if (kept != NULL) {
        sink = kept[0]; /* at: kept_for_next */
    }
    kept = ngx_pcalloc(r->pool, four); /* allocated: kept_for_next */
    return none(r);
}


static ngx_int_t
overflow(ngx_http_request_t *r)
{
    size_t   length = four;
    u_char  *p = ngx_pnalloc(r->pool, length); /* allocated: overflow */

    ngx_memcpy(p, "word", 4);
    p[length] = '\0'; /* at: overflow */

    /* These only follow from it. */
    sink = ngx_strlen(p);
    sink = ngx_atoi(p, length + 1);
    return none(r);
}


static ngx_int_t
overflow_of_nothing(ngx_http_request_t *r)
{
    size_t   length = four - 4;
    u_char  *p = ngx_pnalloc(r->pool, length);

    p[length] = '\0'; /* at: overflow_of_nothing */
    return none(r);
}


static ngx_int_t
overflow_in_nginx(ngx_http_request_t *r)
{
    u_char  *p = ngx_pcalloc(r->pool, 4); /* allocated: overflow_in_nginx */

    ngx_sprintf(p, "%ui", (ngx_uint_t) 12345); /* at: overflow_in_nginx */
    return none(r);
}


static ngx_int_t
overflow_on_head(ngx_http_request_t *r)
{
    u_char  *p = ngx_pnalloc(r->pool, 4);

    if (r->method == NGX_HTTP_HEAD) {
        p[four] = '\0'; /* at: overflow_on_head */
    }
    return none(r);
}


static ngx_int_t
overflow_later(ngx_http_request_t *r)
{
    static size_t   requests;
    u_char         *p = ngx_pnalloc(r->pool, 8);

    /* This reaches far into what the pool hands out next, and nginx dies of it. */
    if (++requests > 600) {
        ngx_memset(p, 'x', 600 * four); /* at: overflow_later */
    }
    return none(r);
}


static ngx_int_t
overread(ngx_http_request_t *r)
{
    uint32_t  *numbers = ngx_pcalloc(r->pool, 4 * sizeof(uint32_t)); /* allocated: overread */

    sink = numbers[four]; /* at: overread */
    return none(r);
}


static ngx_int_t
long_reply(ngx_http_request_t *r)
{
    u_char  *p = ngx_pcalloc(r->pool, 4); /* allocated: long_reply */

    return reply(r, p, 6);
}


static ngx_int_t
c_string(ngx_http_request_t *r)
{
    ngx_str_t  word = ngx_string("word");

    word.data = ngx_pstrdup(r->pool, &word); /* allocated: c_string */
    sink = ngx_strlen(word.data); /* at: c_string */
    return none(r);
}


static ngx_int_t
unwritten_branch(ngx_http_request_t *r)
{
    ngx_uint_t  *flag = ngx_palloc(r->pool, sizeof(ngx_uint_t)); /* allocated: unwritten_branch */

    if (*flag == 7) { /* at: unwritten_branch */
        sink++;
    }
    return none(r);
}


static ngx_int_t
unwritten_reply(ngx_http_request_t *r)
{
    ngx_buf_t  *b = ngx_create_temp_buf(r->pool, 16); /* allocated: unwritten_reply */

    ngx_memcpy(b->pos, "half", 4);
    return reply(r, b->pos, 16);
}


static void
start_timer(ngx_event_t *ev, ngx_event_handler_pt handler, void *data, ngx_msec_t delay)
{
    if (!ev->timer_set) {
        ev->handler = handler;
        ev->data = data;
        ev->log = ngx_cycle->log;
        ev->cancelable = 1;
        ngx_add_timer(ev, delay);
    }
}


static void
read_late(ngx_event_t *ev)
{
    ngx_uint_t  **two = ev->data;

    sink = *two[0]; /* at: dead_read */
    sink = *two[1];
}


static ngx_int_t
dead_read(ngx_http_request_t *r)
{
    static ngx_event_t   ev;
    static ngx_uint_t   *two[2];

    two[0] = ngx_pcalloc(r->pool, sizeof(ngx_uint_t)); /* allocated: dead_read */
    two[1] = &r->method;
    start_timer(&ev, read_late, two, 60000);
    return none(r);
}


static void
write_late(ngx_event_t *ev)
{
    *(ngx_uint_t *) ev->data = 0; /* at: dead_write */
}


static ngx_int_t
dead_write(ngx_http_request_t *r)
{
    static ngx_event_t  ev;

    start_timer(&ev, write_late, ngx_pcalloc(r->pool, sizeof(ngx_uint_t)), 1); /* allocated: dead_write */
    return none(r);
}


static void
do_nothing(ngx_event_t *ev)
{
}


static ngx_int_t
dead_event(ngx_http_request_t *r)
{
    ngx_event_t  *ev = ngx_pcalloc(r->pool, sizeof(ngx_event_t)); /* allocated: dead_event */

    start_timer(ev, do_nothing, NULL, 5);
    return none(r);
}


static ngx_int_t
second_finalize(ngx_http_request_t *r)
{
    ngx_int_t  rc = none(r);

    ngx_http_finalize_request(r, rc); /* freed: second_finalize */
    return rc;
}


static ngx_int_t
double_free(ngx_http_request_t *r)
{
    u_char  *p = ngx_pmemalign(r->pool, 8192, 16); /* allocated: double_free */

    ngx_free(p); /* freed: double_free */
    return none(r);
}


static ngx_int_t
heap_overflow(ngx_http_request_t *r)
{
    volatile u_char  *p = malloc(four); /* allocated: heap_overflow */

    p[four] = 0; /* at: heap_overflow */
    free((void *) p);
    return none(r);
}


static ngx_int_t
heap_use_after_free(ngx_http_request_t *r)
{
    static u_char *volatile  p;

    p = ngx_calloc(32, r->connection->log); /* allocated: heap_use_after_free */
    ngx_free(p); /* freed: heap_use_after_free */
    sink = p[20]; /* at: heap_use_after_free */
    return none(r);
}


static ngx_int_t
after_a_failure(ngx_http_request_t *r)
{
    static u_char *volatile  p;

    p = calloc(1, 32);
    if (p == NULL) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }
    if (ngx_palloc(r->pool, 8) == NULL) {
        free(p); /* freed: after_a_failure */
    }
    sink = p[0]; /* at: after_a_failure */
    free(p);
    return none(r);
}


static ngx_int_t
stack_overflow(ngx_http_request_t *r)
{
    volatile u_char  word[4] = { 0 };

    sink = word[four]; /* at: stack_overflow */
    return none(r);
}


static ngx_int_t
two_mistakes(ngx_http_request_t *r)
{
    ngx_uint_t  *flag = ngx_palloc(r->pool, sizeof(ngx_uint_t));

    if (*flag == 9) { /* at: two_mistakes */
        sink++;
    }
    return overread(r);
}


static ngx_int_t
overread_and_crash(ngx_http_request_t *r)
{
    static ngx_uint_t *volatile   nothing;
    u_char                       *p = ngx_pcalloc(r->pool, 4);

    sink = p[four];
    sink = *nothing; /* at: overread_and_crash */
    return none(r);
}


/* No memory is misused, so nothing shows that the module is to blame. */
static ngx_int_t
crash_in_nginx(ngx_http_request_t *r)
{
    r->pool->cleanup = (void *) 8;
    return none(r);
}


#define MISUSE(name)  { #name, name }

static struct { const char *name; misuse_pt handler; }  misuses[] = {
    MISUSE(none), MISUSE(overflow), MISUSE(overflow_of_nothing), MISUSE(overflow_in_nginx), MISUSE(overflow_on_head),
    MISUSE(overflow_later), MISUSE(overread), MISUSE(long_reply), MISUSE(c_string), MISUSE(unwritten_branch),
    MISUSE(unwritten_reply), MISUSE(dead_read), MISUSE(dead_write), MISUSE(dead_event), MISUSE(second_finalize),
    MISUSE(double_free), MISUSE(heap_overflow), MISUSE(heap_use_after_free), MISUSE(stack_overflow),
    MISUSE(two_mistakes), MISUSE(overread_and_crash), MISUSE(crash_in_nginx), MISUSE(after_a_failure),
    MISUSE(kept_for_next), { "overflow_in_conf", none }, { NULL, NULL }
};


static char *
misuse(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    u_char                    *p;
    ngx_str_t                 *value = cf->args->elts;
    ngx_uint_t                 i;
    ngx_http_core_loc_conf_t  *clcf = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);

    if (ngx_strcmp(value[1].data, "overflow_in_conf") == 0) {
        p = ngx_pnalloc(cf->pool, 4); /* allocated: overflow_in_conf */
        p[four] = '\0'; /* at: overflow_in_conf */
    }

    for (i = 0; misuses[i].name; i++) {
        if (ngx_strcmp(value[1].data, misuses[i].name) == 0) {
            clcf->handler = misuses[i].handler;
            return NGX_CONF_OK;
        }
    }
    return "names no mistake";
}


static ngx_command_t  commands[] = {
    { ngx_string("misuse"), NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1, misuse, 0, 0, NULL },
    ngx_null_command
};

static ngx_http_module_t  context;

ngx_module_t  ngx_http_misuse_module = {
    NGX_MODULE_V1, &context, commands, NGX_HTTP_MODULE,
    NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
};
