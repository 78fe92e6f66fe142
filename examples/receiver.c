/* Receives datagrams on a UD queue pair, and prints when the NIC completed each one and how long
 * it then took to reach this program.
 *
 *     cc receiver.c $(pkg-config --cflags --libs phcsync libibverbs) -o receiver
 *     ./receiver DEVICE [COUNT [CLOCK]]
 */
#define _DEFAULT_SOURCE
#include <err.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <phcsync.h>

enum { DEPTH = 64, MESSAGE_BYTES = 4096 + 40, PORT = 1, QKEY = 0x11111111 };

static char buffers[DEPTH][MESSAGE_BYTES];

/* Returns the result of a libibverbs call, or exits with a message if it is NULL. */
static void *must(void *made, const char *what)
{
    if (!made)
        err(1, "can't %s", what);
    return made;
}

/* Opens an RDMA device by name, and exits unless it can stamp completions. */
static struct ibv_context *open_device(const char *name)
{
    struct ibv_device **devices = must(ibv_get_device_list(NULL), "list RDMA devices");
    struct ibv_context *context = NULL;
    struct ibv_device_attr_ex attributes;

    for (int i = 0; devices[i] && !context; i++)
        if (!strcmp(ibv_get_device_name(devices[i]), name))
            context = must(ibv_open_device(devices[i]), "open the device");
    ibv_free_device_list(devices);
    if (!context)
        errx(1, "there is no device %s; ibv_devices lists them", name);
    if (ibv_query_device_ex(context, NULL, &attributes) || !attributes.hca_core_clock ||
        !attributes.completion_timestamp_mask)
        errx(1, "%s does not stamp completions; see `phcsyncd doctor`", name);
    return context;
}

/* Creates a UD queue pair, and makes it ready to receive. */
static struct ibv_qp *create_queue_pair(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr wanted = {
        .qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1}};
    struct ibv_qp *qp = must(ibv_create_qp(pd, &wanted), "create a queue pair");
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY};
    struct ibv_qp_attr ready = {.qp_state = IBV_QPS_RTR};

    if (ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ||
        ibv_modify_qp(qp, &ready, IBV_QP_STATE))
        errx(1, "can't make the queue pair ready to receive");
    return qp;
}

/* Posts a receive into one of the buffers. */
static void post(struct ibv_qp *qp, struct ibv_mr *mr, uint64_t slot)
{
    struct ibv_sge piece = {(uintptr_t)buffers[slot], MESSAGE_BYTES, mr->lkey};
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &piece, .num_sge = 1}, *bad;

    if (ibv_post_recv(qp, &request, &bad))
        errx(1, "can't post a receive");
}

/* Prints a completion's time, and its delay until the time `seen`. It reopens a retired clock. */
static void report(phcsync_clock *clock, const char *name, uint64_t stamp, struct timespec seen)
{
    phcsync_time t;
    int refusal = phcsync_convert(clock, stamp, &t);

    if (refusal == PHCSYNC_RETIRED) {
        phcsync_reopen(clock, NULL, name); /* if this fails, it stays retired until the next try */
        refusal = phcsync_convert(clock, stamp, &t);
    }
    printf("stamp=%" PRIu64 " status=%s", stamp, phcsync_status_name(t.status));
    if (!refusal)
        printf(" time_ns=%" PRId64 " bound_ns=%" PRId64 " delay_ns=%" PRId64, t.time_ns, t.bound_ns,
               seen.tv_sec * 1000000000 + seen.tv_nsec - t.time_ns);
    putchar('\n');
}

int main(int argc, char **argv)
{
    if (argc < 2)
        errx(2, "usage: receiver DEVICE [COUNT [CLOCK]]");
    long left = argc > 2 ? atol(argv[2]) : 10;
    const char *name = argc > 3 ? argv[3] : argv[1];
    struct ibv_context *context = open_device(argv[1]);
    phcsync_clock clock;

    if ((errno = -phcsync_open(&clock, NULL, name)))
        err(1, "can't open the clock %s (see `phcsyncd status`)", name);

    /* This flag gives cycles. The WALLCLOCK one would give PHC time, for the clock NAME.phc. */
    struct ibv_cq_init_attr_ex stamped = {.cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_cq_ex *cq = must(ibv_create_cq_ex(context, &stamped), "create a stamping CQ");
    struct ibv_pd *pd = must(ibv_alloc_pd(context), "allocate a protection domain");
    struct ibv_mr *mr = must(ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE), "register memory");
    struct ibv_qp *qp = create_queue_pair(pd, ibv_cq_ex_to_cq(cq));

    for (int slot = 0; slot < DEPTH; slot++)
        post(qp, mr, slot);
    fprintf(stderr, "listening on queue pair %u, with qkey %#x\n", qp->qp_num, QKEY);

    while (left > 0) {
        struct timespec seen;
        int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});

        if (error == ENOENT)
            continue;
        if (error || cq->status != IBV_WC_SUCCESS)
            errx(1, "a receive failed: %s", error ? strerror(error) : ibv_wc_status_str(cq->status));
        clock_gettime(CLOCK_REALTIME, &seen);
        uint64_t stamp = ibv_wc_read_completion_ts(cq), slot = cq->wr_id;
        ibv_end_poll(cq);
        report(&clock, name, stamp, seen);
        post(qp, mr, slot);
        left--;
    }
    phcsync_close(&clock);
    return 0;
}
