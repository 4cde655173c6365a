/* Writes new files into the directory out/, as fast as it can.
 *
 *   writer write-only MIB    one file, in order, in writes of 64 KiB
 *   writer read-write MIB    the same, opened for reading too, as Fortran and HDF5 do
 *   writer small COUNT       files of 100 bytes
 *
 * Prints "written" at the end.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char block[64 << 10];

static void write_file(const char *path, int access, long writes, ssize_t length) {
    int file = open(path, access | O_CREAT | O_TRUNC, 0644);
    if (file < 0) err(1, "cannot create %s", path);
    while (writes-- > 0)
        if (write(file, block, length) != length) err(1, "cannot write %s", path);
    if (close(file)) err(1, "cannot close %s", path);
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: writer write-only|read-write|small AMOUNT");
    long amount = atol(argv[2]), blocks = (amount << 20) / sizeof block;
    memset(block, 'x', sizeof block);
    if (!strcmp(argv[1], "write-only")) {
        write_file("out/large", O_WRONLY, blocks, sizeof block);
    } else if (!strcmp(argv[1], "read-write")) {
        write_file("out/large", O_RDWR, blocks, sizeof block);
    } else if (!strcmp(argv[1], "small")) {
        for (long number = 0; number < amount; number++) {
            char path[32];
            snprintf(path, sizeof path, "out/%ld", number);
            write_file(path, O_WRONLY, 1, 100);
        }
    } else {
        errx(2, "no way of writing is called %s", argv[1]);
    }
    puts("written");
    return 0;
}
