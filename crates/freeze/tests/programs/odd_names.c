/* Names that are not UTF-8: the thread's, a mapped file's and a socket's. */
#include "check.h"

#include <sys/prctl.h>
#include <sys/un.h>

int main(void) {
    /* The kernel cuts it in the middle of its eighth letter. */
    const char *name = "\xce\xb1\xce\xb2\xce\xb3\xce\xb4\xce\xb5\xce\xb6\xce\xb7\xce\xb8", *path = "caf\xe9\n ";
    char got[16];
    struct sockaddr_un address = {AF_UNIX, "\xe9tage"};
    int fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600), listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(prctl(PR_SET_NAME, name) == 0 && ftruncate(fd, 4096) == 0);
    char *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd), unlink(address.sun_path);
    CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    snapshot();
    shared[0] = 's';
    CHECK(read(open(path, O_RDONLY), got, 1) == 1 && *got == 's');
    CHECK(prctl(PR_GET_NAME, got) == 0 && !memcmp(got, name, 15));
    CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address) == 0);
}
