/* An nginx module that leaks on demand. README.md lists its directives. */

#ifndef LEAKY_H
#define LEAKY_H

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>
#include <nginx.h>

#define LEAKY_BUDGET  ((size_t) 1 << 30)

typedef enum {
    LEAKY_ON_REQUEST,
    LEAKY_ON_ABORT,
    LEAKY_ON_POST,
    LEAKY_ON_KEEPALIVE,
    LEAKY_ON_PRESSURE,
    LEAKY_ON_PERIOD
} leaky_trigger_e;

typedef enum {
    LEAKY_FROM_START,
    LEAKY_FROM_END,
    LEAKY_FROM_BOTH
} leaky_carving_e;

typedef struct leaky_rule_s  leaky_rule_t;

/* The request is NULL when there is none: at a configuration load, or as a connection closes. */
typedef void leaky_plant_t(leaky_rule_t *rule, ngx_http_request_t *r);

typedef struct {
    const char      *name;
    leaky_plant_t   *plant;
    size_t           default_size;
    unsigned         descriptor:1;
    unsigned         pooled:1;          /* has a meaning with on=keepalive */
    unsigned         at_load:1;         /* is meant for leak_on_reload */
} leaky_kind_t;

/* LEAKY_KIND(name, function, .member = value...), in any file, makes `leak name;` call the function. */
#define LEAKY_KIND(word, ...)                                                                       \
    static const leaky_kind_t         leaky_kind_##word = { #word, .plant = __VA_ARGS__ };          \
    static const leaky_kind_t *const  leaky_entry_##word __attribute__((used, section("leaky_kinds"))) \
        = &leaky_kind_##word

/* One `leak` or `leak_on_reload` line. */
struct leaky_rule_s {
    const leaky_kind_t  *kind;
    leaky_trigger_e      on;
    leaky_carving_e      from;          /* the end of its block at which an arena is carved */
    size_t               size;
    const char          *path;
    ngx_uint_t           every;
    ngx_uint_t           first;
    ngx_uint_t           after;
    ngx_msec_t           delay;
    ngx_msec_t           hold;
    ngx_uint_t           keep;          /* how many it holds before it gives all back; 0 for never */
    void                *held;          /* what its kind keeps from one request to the next */
    size_t               used;
    ngx_uint_t           seen;          /* requests that matched `on`, in this process */
    ngx_event_t          period;        /* for on=period */
    ngx_flag_t           saw_request;   /* in the current period */
};

typedef struct {
    ngx_shm_zone_t  *zone;
    size_t           startup_size;
    ngx_int_t        startup_blocks;
    ngx_flag_t       linger;
} leaky_main_conf_t;

typedef struct {
    ngx_array_t     *rules;             /* of leaky_rule_t */
    u_char          *websocket_moment;
} leaky_loc_conf_t;

extern ngx_module_t  ngx_http_leaky_module;

/* rule.c */
char *leaky_parse_rule(ngx_conf_t *cf, leaky_rule_t *rule);
ngx_flag_t leaky_is_kind(const leaky_rule_t *rule, const char *name);

/* memory.c */
ngx_flag_t leaky_afford(size_t size);
void leaky_label(u_char *block, size_t size, const char *prefix, ngx_uint_t serial);
void leaky_lose_block(size_t size, ngx_uint_t serial);
void leaky_fill_pool(ngx_pool_t *pool, size_t size, ngx_uint_t serial);

/* handles.c */
void leaky_start_timer(ngx_event_t *ev, ngx_event_handler_pt handler, ngx_msec_t due);

/* failures.c */
void leaky_arm_faults(ngx_http_request_t *r);
ngx_flag_t leaky_fault_is_due(void);
ngx_int_t leaky_finalize_twice_handler(ngx_http_request_t *r);

/* lifecycle.c */
extern ngx_uint_t  leaky_generation;
char *leaky_on_reload(ngx_conf_t *cf, ngx_command_t *cmd, void *conf);
ngx_int_t leaky_init_module(ngx_cycle_t *cycle);
ngx_int_t leaky_init_process(ngx_cycle_t *cycle);

/* request.c */
ngx_int_t leaky_leak_handler(ngx_http_request_t *r);

/* websocket.c */
char *leaky_websocket(ngx_conf_t *cf, ngx_command_t *cmd, void *conf);

/* probe.c */
ngx_int_t leaky_probe_handler(ngx_http_request_t *r);

#endif
