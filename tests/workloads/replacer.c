/* Makes files in the directory out/, and changes them after a snapshot.
 *
 *   replacer WAY MIB REPEATS    replaces the same bytes of one file so many times; `ways` lists the ways
 *   replacer many COUNT         overwrites, renames, removes and creates small files, COUNT in all
 *
 * Prints "ready" once the files are made, and waits for a file called `change` or `check`. After `change` it prints how
 * many of the old bytes it has replaced, and waits to be killed. After `check` it prints "resumed", and fails unless
 * the files are as it made them.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, RECORD = 1000, BLOCK = 64 << 10, SMALL = 100, OLD = 'o', NEW = 'n' };
/* What happens to a small file follows from its number. */
enum { OVERWRITTEN, RENAMED, REMOVED, CREATED, FATES };

static const char LARGE[] = "out/large";
static long size, count;
static int held;
static char *mapping;

static long must(long result) {
    if (result < 0) err(1, "cannot change a file");
    return result;
}

static const char *filled(int byte) {
    static char block[BLOCK];
    return block[0] == byte ? block : memset(block, byte, sizeof block);
}

/* Returns the file, still open. */
static int make(const char *path, int byte, long length) {
    int file = must(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644));
    while (length > 0) length -= must(write(file, filled(byte), length < BLOCK ? length : BLOCK));
    return file;
}

static void check(const char *path, long length) {
    static char found[BLOCK];
    int file = open(path, O_RDONLY);
    if (file < 0) err(1, "%s is not back", path);
    for (long got; (got = must(read(file, found, sizeof found))); length -= got)
        if (memcmp(found, filled(OLD), got)) errx(1, "%s holds new bytes", path);
    if (length) errx(1, "%s has another length", path);
    close(file);
}

/* Each way returns how many of the old bytes it has replaced. */

static long by_pwrite(void) {
    long replaced = 0;
    int file = must(open(LARGE, O_WRONLY));
    for (long at = 0; at + PAGE <= size; at += 10 * PAGE) replaced += must(pwrite(file, filled(NEW), PAGE, at));
    close(file);
    return replaced;
}

static long by_seek(void) {
    long replaced = 0;
    int file = must(open(LARGE, O_RDWR));
    for (long at = 0; at + RECORD <= size; at += 10 * RECORD) {
        must(lseek(file, at, SEEK_SET));
        replaced += must(write(file, filled(NEW), RECORD));
    }
    close(file);
    return replaced;
}

static long by_header(void) {
    must(write(held, filled(NEW), RECORD));
    must(lseek(held, 0, SEEK_SET));
    long replaced = must(write(held, filled(NEW), BLOCK));
    must(lseek(held, 0, SEEK_END));
    return replaced;
}

static long by_truncation(void) {
    close(make(LARGE, NEW, size));
    return size;
}

static long by_unlink(void) {
    must(unlink(LARGE));
    close(make(LARGE, NEW, size));
    return size;
}

static long by_mapping(void) {
    long replaced = 0;
    for (long at = 0; at + PAGE <= size; at += 10 * PAGE, replaced += PAGE) memset(mapping + at, NEW, PAGE);
    must(msync(mapping, size, MS_SYNC));
    return replaced;
}

static const char *small(long number) {
    static char path[32];
    snprintf(path, sizeof path, "out/%ld", number);
    return path;
}

static long many(void) {
    long replaced = 0;
    for (long number = 0; number < count; number++) {
        const char *path = small(number);
        char renamed[40];
        int file;
        switch (number % FATES) {
        case OVERWRITTEN:
            file = must(open(path, O_RDWR));
            replaced += must(write(file, filled(NEW), SMALL));
            close(file);
            break;
        case RENAMED:
            snprintf(renamed, sizeof renamed, "%s.old", path);
            must(rename(path, renamed));
            break;
        case REMOVED:
            must(unlink(path));
            replaced += SMALL;
            break;
        case CREATED:
            close(make(path, NEW, SMALL));
        }
    }
    return replaced;
}

static const struct {
    const char *name;
    long (*change)(void);
} ways[] = {
    {"pwrite", by_pwrite}, {"seek", by_seek},       {"header", by_header}, {"truncate", by_truncation},
    {"unlink", by_unlink}, {"mapping", by_mapping}, {"many", many},
};

static void make_large(long (*change)(void)) {
    held = make(LARGE, OLD, size);
    if (change != by_header) close(held);
    if (change != by_mapping) return;
    int file = must(open(LARGE, O_RDWR));
    mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED) err(1, "cannot map %s", LARGE);
    close(file);
}

static void check_all(void) {
    if (size) check(LARGE, size);
    for (long number = 0; number < count; number++) {
        if (number % FATES != CREATED) check(small(number), SMALL);
        else if (!access(small(number), F_OK)) errx(1, "%s is still there", small(number));
    }
}

int main(int argc, char **argv) {
    long (*change)(void) = NULL;
    for (size_t i = 0; argc > 2 && i < sizeof ways / sizeof *ways; i++)
        if (!strcmp(argv[1], ways[i].name)) change = ways[i].change;
    if (!change) errx(2, "usage: replacer WAY MIB [REPEATS], or replacer many COUNT");
    setlinebuf(stdout);

    if (change == many) count = atol(argv[2]);
    else size = atol(argv[2]) << 20, make_large(change);
    for (long number = 0; number < count; number++)
        if (number % FATES != CREATED) close(make(small(number), OLD, SMALL));
    puts("ready");

    while (access("change", F_OK)) {
        if (!access("check", F_OK)) {
            puts("resumed");
            check_all();
            return 0;
        }
        usleep(1000);
    }
    long replaced = change();
    for (int repeats = argc > 3 ? atoi(argv[3]) : 1; repeats > 1; repeats--) change();
    printf("%ld\n", replaced);
    for (;;) pause();
}
