/* A private mapping keeps its changes, zeros included, and a shared one still reaches its file. */
#include "check.h"

int main(void) {
    char page[4096], got;
    int fd = open("mapped", O_RDWR | O_CREAT | O_TRUNC, 0600), other = open("shared", O_RDWR | O_CREAT, 0600);
    memset(page, 'f', sizeof page);
    CHECK(write(fd, page, 4096) == 4096 && write(fd, page, 4096) == 4096 && ftruncate(other, 4096) == 0);
    char *private = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    char *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, other, 0);
    close(fd), close(other);
    memset(private, 0, 4096);
    snapshot();
    shared[0] = 's';
    CHECK(private[0] == 0 && private[4096] == 'f');
    CHECK(read(open("shared", O_RDONLY), &got, 1) == 1 && got == 's');
}
