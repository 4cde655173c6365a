/* A UDP socket keeps its address. */
#include "inet.h"

int main(void) {
    int inbox = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
    Address at = address("127.0.0.1", 0);
    CHECK(bind(inbox, (struct sockaddr *)&at, sizeof at) == 0);
    at = name_of(inbox);
    CHECK(connect(sender, (struct sockaddr *)&at, sizeof at) == 0);
    snapshot();
    put(sender, "hello");
    CHECK(gives(inbox, "hello"));
}
