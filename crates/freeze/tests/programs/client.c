/* client PORT: a rank whose parent holds its socket on descriptor 50, and a listener at this port. */
#include "inet.h"

int main(int count, char **arguments) {
    Address server = address("127.0.0.1", atoi(arguments[1]));
    int early = connect_to(server), dropped = connect_to(server), abandoned = connect_to(server);
    put(50, "request"), put(early, "hello"), put(abandoned, "bye"), close(abandoned);
    snapshot();
    CHECK(gives(50, "reply") && gives(early, "welcome") && gives(dropped, "sorry") && gives(dropped, ""));
    put(connect_to(server), "late");
    snapshot();
}
