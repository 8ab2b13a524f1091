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

typedef struct leaky_rule_s  leaky_rule_t;

/* The request is NULL when there is none: at a configuration load, or as a connection closes. */
typedef void leaky_plant_t(leaky_rule_t *rule, ngx_http_request_t *r);

typedef struct {
    const char      *name;
    leaky_plant_t   *plant;
    size_t           default_size;
    unsigned         descriptor:1;
    unsigned         pooled:1;          /* has a meaning with on=keepalive */
} leaky_kind_t;

/* One `leak` or `leak_on_reload` line. */
struct leaky_rule_s {
    const leaky_kind_t  *kind;
    leaky_trigger_e      on;
    size_t               size;
    const char          *path;
    ngx_uint_t           every;
    ngx_uint_t           first;
    ngx_uint_t           after;
    ngx_msec_t           delay;
    ngx_msec_t           hold;
    ngx_uint_t           seen;          /* requests that matched `on`, in this process */
    ngx_event_t          period;        /* for on=period */
    ngx_flag_t           saw_request;   /* in the current period */
};

typedef struct {
    ngx_shm_zone_t  *zone;
    size_t           startup_size;
    ngx_flag_t       linger;
} leaky_main_conf_t;

typedef struct {
    ngx_array_t     *rules;             /* of leaky_rule_t */
} leaky_loc_conf_t;

extern ngx_module_t  ngx_http_leaky_module;

/* rule.c */
char *leaky_parse_rule(ngx_conf_t *cf, leaky_rule_t *rule);
ngx_flag_t leaky_is_kind(const leaky_rule_t *rule, const char *name);

/* memory.c */
ngx_flag_t leaky_afford(size_t size);
void leaky_lose_block(size_t size, ngx_uint_t serial);
void leaky_fill_pool(ngx_pool_t *pool, size_t size, ngx_uint_t serial);
leaky_plant_t  leaky_plant_malloc, leaky_plant_cycle, leaky_plant_large, leaky_plant_mmap,
               leaky_plant_slab, leaky_plant_deferred;

/* handles.c */
void leaky_start_timer(ngx_event_t *ev, ngx_event_handler_pt handler, ngx_msec_t due);
leaky_plant_t  leaky_plant_file, leaky_plant_socket, leaky_plant_eventfd, leaky_plant_timer,
               leaky_plant_cleanup, leaky_plant_connection, leaky_plant_thread, leaky_plant_request;

/* failures.c */
leaky_plant_t  leaky_plant_crash, leaky_plant_use_after_free, leaky_plant_alert, leaky_plant_hang,
               leaky_plant_deaf;
void leaky_arm_faults(ngx_http_request_t *r);
ngx_flag_t leaky_fault_is_due(void);

/* lifecycle.c */
extern ngx_uint_t  leaky_generation;
char *leaky_on_reload(ngx_conf_t *cf, ngx_command_t *cmd, void *conf);
ngx_int_t leaky_init_module(ngx_cycle_t *cycle);
ngx_int_t leaky_init_process(ngx_cycle_t *cycle);

/* request.c */
ngx_int_t leaky_leak_handler(ngx_http_request_t *r);

/* probe.c */
ngx_int_t leaky_probe_handler(ngx_http_request_t *r);

#endif
