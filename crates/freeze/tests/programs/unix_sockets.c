/* Unix streams, a closed peer, a listener, and datagrams with their boundaries. */
#include "check.h"

#include <sys/un.h>

int main(void) {
    int stream[2], closed[2], datagram[2];
    struct sockaddr_un path = {AF_UNIX, "socket"}, abstract = {AF_UNIX};
    socklen_t length = sizeof abstract;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), inbox = socket(AF_UNIX, SOCK_DGRAM, 0);
    int sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, stream), socketpair(AF_UNIX, SOCK_STREAM, 0, closed);
    socketpair(AF_UNIX, SOCK_DGRAM, 0, datagram), put(datagram[0], "paired");
    unlink("socket");
    CHECK(bind(listener, (struct sockaddr *)&path, sizeof path) == 0 && listen(listener, 4) == 0);
    CHECK(bind(inbox, (struct sockaddr *)&abstract, sizeof(sa_family_t)) == 0);
    getsockname(inbox, (struct sockaddr *)&abstract, &length);
    CHECK(connect(sender, (struct sockaddr *)&abstract, length) == 0);
    put(stream[0], "there"), put(stream[1], "back"), put(closed[1], "last"), close(closed[1]);
    put(sender, "one"), put(sender, "two");
    snapshot();
    put(sender, "three"), put(datagram[0], "still");
    CHECK(gives(datagram[1], "paired") && gives(datagram[1], "still"));
    CHECK(gives(stream[1], "there") && gives(stream[0], "back") && gives(closed[0], "last"));
    CHECK(gives(closed[0], ""));
    CHECK(gives(inbox, "one") && gives(inbox, "two") && gives(inbox, "three"));
    CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&path, sizeof path) == 0);
    CHECK(accept(listener, NULL, NULL) >= 0);
}
