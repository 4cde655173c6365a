/* Ways to be inside the vDSO at a snapshot. Each checks the time that it gets against the kernel's. */
#include "check.h"

#include <sys/time.h>
#include <ucontext.h>

enum { PRECISE, COARSE, DAY, SECONDS, CPU, READINGS };
enum { TRAP_FLAG = 0x100 };

/* How far each reading is followed. The time taken grows with its square. */
#ifndef MAX_STEPS
#define MAX_STEPS 100
#endif

/* In nanoseconds: through the C library, or else from the kernel. */
static inline int64_t take_reading(int kind, int from_kernel) {
    struct timespec now = {0};
    struct timeval day = {0};
    unsigned cpu = ~0u;
    clockid_t clock = kind == PRECISE ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE;
    switch (kind) {
    case DAY:
        CHECK(0 == (from_kernel ? syscall(SYS_gettimeofday, &day, NULL) : gettimeofday(&day, NULL)));
        return day.tv_sec * 1000000000L + day.tv_usec * 1000;
    case SECONDS:
        return (from_kernel ? syscall(SYS_time, NULL) : time(NULL)) * 1000000000L;
    case CPU:
        CHECK(from_kernel || (getcpu(&cpu, NULL) == 0 && cpu < CPU_SETSIZE));
        return 0;
    default:
        CHECK(0 == (from_kernel ? syscall(SYS_clock_gettime, clock, &now) : clock_gettime(clock, &now)));
        return now.tv_sec * 1000000000L + now.tv_nsec;
    }
}

/* Whether one reading can come after another. A coarse clock lags by up to a tick, on each machine by another. */
static inline int follows(int kind, int64_t earlier, int64_t later) {
    return earlier <= later + (kind == COARSE ? 20000000 : 0);
}

static inline void check_clocks(void) {
    for (int kind = 0; kind < READINGS; kind++) {
        int64_t before = take_reading(kind, 1), reading = take_reading(kind, 0);
        CHECK(follows(kind, before, reading) && follows(kind, reading, take_reading(kind, 1)));
    }
}

/* For a thread that is nearly always in the vDSO. It ends when `spinning` is cleared. */
static volatile int spinning = 1;

static inline void *spin(void *argument) {
    int kind = (intptr_t)argument;
    while (spinning) {
        int64_t last = take_reading(kind, 1);
        for (int round = 0; round < 1000; round++) {
            int64_t reading = take_reading(kind, 0);
            CHECK(follows(kind, last, reading));
            last = reading;
        }
        CHECK(follows(kind, last, take_reading(kind, 1)));
    }
    return NULL;
}

static volatile struct {
    uintptr_t start, end;
    int kinds, kind, stop_at, steps, handlers, is_done;
    /* The instructions between the first reading's start and the vDSO. */
    int approach;
    void (*innermost)(void);
} nest;

static inline void set_trap_flag(long flag) {
    __asm__ volatile("lea -128(%%rsp), %%rsp; pushfq; andq $~0x100, (%%rsp); orq %0, (%%rsp); popfq; lea 128(%%rsp), %%rsp"
                     :
                     : "r"(flag)
                     : "cc", "memory");
}

/* Steps through a reading. Returns when the handlers that have interrupted it have returned. */
static inline void descend(void) {
    for (; nest.kind < nest.kinds; nest.kind++, nest.stop_at = 0) {
        int kind = nest.kind;
        if (nest.stop_at == MAX_STEPS) continue;
        int64_t before = take_reading(kind, 1);
        nest.steps = 0;
        set_trap_flag(TRAP_FLAG);
        int64_t reading = take_reading(kind, 0);
        set_trap_flag(0);
        CHECK(follows(kind, before, reading) && follows(kind, reading, take_reading(kind, 1)));
        if (nest.is_done) return;
    }
    nest.is_done = 1;
    nest.innermost();
}

static inline void on_step(int signal, siginfo_t *information, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uintptr_t instruction = registers[REG_RIP];
    if (instruction < nest.start || instruction >= nest.end) {
        nest.approach += nest.handlers == 0;
    } else if (nest.steps++ == nest.stop_at) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        nest.stop_at++, nest.handlers++;
        descend();
    }
}

/* Calls `innermost` below nested signal handlers: one for each instruction of the first `kinds` of reading, to which
 * it returns. */
static inline void inside_readings(int kinds, void (*innermost)(void)) {
    char line[512];
    uintptr_t start = 0, end = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "[vdso]")) sscanf(line, "%lx-%lx", &start, &end);
    fclose(maps);
    check_clocks();
    nest = (__typeof__(nest)){.start = start, .end = end, .kinds = kinds, .innermost = innermost};
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO | SA_NODEFER}, NULL);
    descend();
    /* Fewer would mean that the readings no longer reach the vDSO. */
    CHECK(nest.handlers > 10 * kinds);
}
