/* A pseudo-terminal keeps its size, its settings and its unread output. */
#include "check.h"

#include <sys/ioctl.h>
#include <termios.h>

int main(void) {
    struct termios settings;
    struct winsize size = {24, 99};
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    unlockpt(master);
    int slave = open(ptsname(master), O_RDWR | O_NOCTTY);
    tcgetattr(slave, &settings), settings.c_lflag &= ~ECHO, tcsetattr(slave, TCSANOW, &settings);
    ioctl(master, TIOCSWINSZ, &size);
    put(slave, "line\n");
    snapshot();
    CHECK(gives(master, "line\r\n") && tcgetattr(slave, &settings) == 0 && !(settings.c_lflag & ECHO));
    CHECK(ioctl(slave, TIOCGWINSZ, &size) == 0 && size.ws_col == 99);
}
