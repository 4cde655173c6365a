/* Memory that does not compress, for timing snapshots.
 *
 *   ballast MIB        fills that much, prints "ready", and once a file called "go" exists, "resumed"
 *   ballast MIB FILE   reads that much of FILE into fresh memory, and prints "resumed"
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    size_t size = (size_t)atol(argv[1]) << 20;
    uint64_t *volatile words = malloc(size), state = 1;
    if (argc > 2) {
        int file = open(argv[2], O_RDONLY);
        for (ssize_t done = 0, more; (size_t)done < size; done += more)
            if ((more = read(file, (char *)words + done, size - done)) <= 0) return 1;
    } else {
        for (uint64_t *word = words, *end = word + size / 8; word < end; word++)
            *word = state = (state ^ state >> 31) * 0x9e3779b97f4a7c15u + 1;
        puts("ready"), fflush(stdout);
        while (access("go", F_OK)) usleep(1000);
    }
    puts("resumed"), fflush(stdout);
    return 0;
}
