/* lazy_binding [pretend]: the first call of a library function, after a restart, leaves the caller's stack alone.
 * With an argument, it makes the dynamic linker believe that it started on a CPU with SSE registers only. */
#include "check.h"

#include <link.h>
#include <sys/auxv.h>

static const char reserve[] = "\x48\x83\xe4\xc0\x48\x2b\x25";
static char *size_variable;

static int find(struct dl_phdr_info *object, size_t length, void *unused) {
    for (int n = 0; n < object->dlpi_phnum && object->dlpi_addr == getauxval(AT_BASE); n++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[n];
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
        char *found = memmem((void *)(object->dlpi_addr + part->p_vaddr), part->p_memsz, reserve, 7);
        if (found) size_variable = found + 11 + *(int *)(found + 7);
    }
    return 0;
}

int main(int count, char **arguments) {
    volatile char canary[4096];
    long small = 640, none = 0;
    int memory = open("/proc/self/mem", O_WRONLY);
    for (int at = 0; at < 4096; at++) canary[at] = 1;
    /* These are bound while there is room. */
    CHECK(write(1, "", 0) == 0 && read(0, &none, 0) == 0 && close(dup(0)) == 0);
    dl_iterate_phdr(find, NULL);
    if (count > 1) CHECK(pwrite(memory, &small, sizeof small, (off_t)size_variable) == sizeof small);
    close(memory);
    snapshot();
    /* `xsave` leaves registers out that are all zeros. */
    int has_avx;
    __asm__("mov $1, %%eax; cpuid; shr $28, %%ecx; and $1, %%ecx" : "=c"(has_avx) : : "eax", "ebx", "edx");
    if (has_avx) __asm__ volatile("vcmpeqps %ymm9, %ymm9, %ymm9");
    CHECK(getpagesize() > 0);
    for (int at = 0; at < 4096; at++) CHECK(canary[at] == 1);
}
