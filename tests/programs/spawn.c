/* MPI's dynamic processes.
 *
 *   spawn children [HOST]   two programs, of 1 and 3 ranks, join the parents in a sum; the second may name a host
 *   spawn many N [KEY VALUE]   N ranks, with that info, join the parent; then as many more, without it, if $AGAIN is set
 *   spawn missing           asks for a program that is not there
 *   spawn names             rank 1 finds rank 0 by a published name, and connects to it
 *   spawn session           makes communicators from process sets, without MPI_Init
 *   spawn survive           rank 1 dies, and rank 0 hears of it from a receive
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void sum(MPI_Comm both, int is_child, const char *word) {
    MPI_Comm all;
    char host[64];
    int rank, size, total, flag, *program;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &flag);
    MPI_Intercomm_merge(both, is_child, &all);
    MPI_Allreduce(&size, &total, 1, MPI_INT, MPI_SUM, all);
    gethostname(host, sizeof host);
    printf("%s %d/%d program %d total %d on %s\n", word, rank, size, *program, total, host);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&both);
}

static void children(char *self, const char *host) {
    char *programs[] = {self, self}, **arguments[] = {(char *[]){"first", NULL}, (char *[]){"se cond", NULL}};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm both;
    if (host) MPI_Info_create(&infos[1]), MPI_Info_set(infos[1], "host", host);
    MPI_Comm_spawn_multiple(2, programs, arguments, (int[]){1, 3}, infos, 0, MPI_COMM_WORLD, &both, MPI_ERRCODES_IGNORE);
    sum(both, 0, "parent");
}

static int universe;

static void report(const char *word, MPI_Comm both, int is_child) {
    MPI_Comm all;
    char host[64];
    int rank, one = 1, total;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Intercomm_merge(both, is_child, &all);
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, all);
    gethostname(host, sizeof host);
    printf("%s %d on %s, with %d of %d\n", word, rank, host, total, universe);
    MPI_Comm_free(&all);
}

static void many(char **argv) {
    MPI_Comm both[2];
    MPI_Info info;
    int worlds = getenv("AGAIN") ? 2 : 1;
    MPI_Info_create(&info);
    if (argv[3]) MPI_Info_set(info, argv[3], argv[4]);
    for (int world = 0; world < worlds; world++) {
        char *words[] = {world ? "later" : "child", NULL};
        MPI_Comm_spawn(argv[0], words, atoi(argv[2]), world ? MPI_INFO_NULL : info, 0, MPI_COMM_WORLD, &both[world], MPI_ERRCODES_IGNORE);
        report("parent", both[world], 0);
    }
    // The children keep their slots until now.
    for (int world = 0; world < worlds; world++) MPI_Barrier(both[world]), MPI_Comm_disconnect(&both[world]);
}

static void names(int rank) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm both;
    int word = rank ? 0 : 42;
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port), MPI_Publish_name("service", MPI_INFO_NULL, port);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &both);
        MPI_Send(&word, 1, MPI_INT, 0, 0, both);
        MPI_Unpublish_name("service", MPI_INFO_NULL, port);
    } else {
        MPI_Lookup_name("service", MPI_INFO_NULL, port);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &both);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, both, MPI_STATUS_IGNORE);
    }
    MPI_Comm_disconnect(&both);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (rank) printf("%d, then %s\n", word, MPI_Lookup_name("service", MPI_INFO_NULL, port) ? "gone" : "still there");
}

#ifdef MPI_SESSION_NULL
static int session(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm first, second;
    int one = 1, total;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &first);
    MPI_Comm_create_from_group(group, "second", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &second);
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, first);
    MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, second);
    printf("total %d\n", total);
    MPI_Comm_free(&first), MPI_Comm_free(&second), MPI_Group_free(&group);
    return MPI_Session_finalize(&session);
}
#endif

int main(int argc, char **argv) {
    MPI_Comm both;
    int rank, flag, *size;
#ifdef MPI_SESSION_NULL
    if (!strcmp(argv[1], "session")) return session();
#endif
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_get_parent(&both);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_UNIVERSE_SIZE, &size, &flag);
    universe = flag ? *size : 0;
    if (!strcmp(argv[1], "child") || !strcmp(argv[1], "later")) {
        report(argv[1], both, 1);
        MPI_Barrier(both), MPI_Comm_disconnect(&both);
    } else if (!strcmp(argv[1], "many")) {
        many(argv);
    } else if (both != MPI_COMM_NULL) {
        sum(both, 1, argv[1]);
    } else if (!strcmp(argv[1], "children")) {
        children(argv[0], argv[2]);
    } else if (!strcmp(argv[1], "names")) {
        names(rank);
    } else if (!strcmp(argv[1], "missing")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        int error = MPI_Comm_spawn("./nothing", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &both, MPI_ERRCODES_IGNORE);
        puts(error ? "refused" : "spawned"), fflush(stdout);
    } else {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1) raise(SIGKILL);
        if (rank == 0 && MPI_Recv(&argc, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)) puts("rank 1 is dead");
    }
    MPI_Finalize();
    return 0;
}
