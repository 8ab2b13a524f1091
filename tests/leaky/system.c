/* Leaks that lie outside the heap and hold no descriptor: mappings, processes and files. */

#include "leaky.h"

#include <sys/syscall.h>

/* What a process counts as against the budget, which so allows 1024 of them. */
#define LEAKY_PROCESS_SIZE  ((size_t) 1 << 20)

static void
leaky_plant_mapped_file(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (!leaky_afford(rule->size)) {
        return;
    }

    int    fd = open(rule->path, O_RDONLY);
    void  *mapping = mmap(NULL, rule->size, PROT_READ, MAP_PRIVATE, fd, 0);

    if (mapping == MAP_FAILED) {
        ngx_log_error(NGX_LOG_ALERT, ngx_cycle->log, ngx_errno, "leaky: cannot map \"%s\"", rule->path);

    } else if (rule->keep) {
        munmap(mapping, rule->size);
    }

    close(fd);
}

static void
leaky_plant_reserve(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (leaky_afford(rule->size)) {
        (void) mmap(NULL, rule->size, PROT_NONE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0);
    }
}

/* It lets go of the worker's sockets, or the client would never see its connection close. */
static void
leaky_sleep_as_child(void)
{
    syscall(SYS_close_range, 3, ~0U, 0);
    prctl(PR_SET_NAME, "leaky_child");
    sleep(600);
    _exit(0);
}

static void
leaky_plant_child(leaky_rule_t *rule, ngx_http_request_t *r)
{
    if (!rule->keep && !leaky_afford(LEAKY_PROCESS_SIZE)) {
        return;
    }

    pid_t  child = fork();

    if (child == 0 && rule->keep) {
        _exit(0);

    } else if (child == 0) {
        leaky_sleep_as_child();

    } else if (child > 0 && rule->keep) {
        waitpid(child, NULL, 0);
    }
}

static void
leaky_plant_orphan(leaky_rule_t *rule, ngx_http_request_t *r)
{
    pid_t  child = leaky_afford(LEAKY_PROCESS_SIZE) ? fork() : -1;

    if (child == 0 && fork() == 0) {
        leaky_sleep_as_child();

    } else if (child == 0) {
        _exit(0);

    } else if (child > 0) {
        waitpid(child, NULL, 0);
    }
}

static void
leaky_plant_temp_file(leaky_rule_t *rule, ngx_http_request_t *r)
{
    ngx_http_core_loc_conf_t  *core = ngx_http_get_module_loc_conf(r, ngx_http_core_module);
    ngx_file_t                 file = { .log = r->connection->log };

    /* The request's pool closes the file, and deletes it only if it is to be cleaned. */
    if (leaky_afford(ngx_pagesize)) {
        (void) ngx_create_temp_file(&file, core->client_body_temp_path, r->pool, 1, rule->keep != 0, 0600);
    }
}

LEAKY_KIND(mapped_file, leaky_plant_mapped_file, .default_size = 4096);
LEAKY_KIND(reserve, leaky_plant_reserve, .default_size = 4096);
LEAKY_KIND(child, leaky_plant_child);
LEAKY_KIND(orphan, leaky_plant_orphan);
LEAKY_KIND(temp_file, leaky_plant_temp_file);
