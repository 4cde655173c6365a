/* A memfd keeps its contents and seals, and is still the file behind its mapping. */
#include "check.h"

int main(void) {
    int fd = memfd_create("notes", MFD_ALLOW_SEALING);
    put(fd, "abc");
    char *mapped = mmap(NULL, 3, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    fcntl(fd, F_ADD_SEALS, F_SEAL_GROW);
    snapshot();
    mapped[0] = 'x';
    CHECK(lseek(fd, 0, SEEK_SET) == 0 && gives(fd, "xbc") && fcntl(fd, F_GET_SEALS) == F_SEAL_GROW);
}
