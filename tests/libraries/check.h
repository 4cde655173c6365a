/* Assertions for programs that use the C library. */
#include <rankrun.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                                    \
    do {                                                                                                    \
        if (!(condition)) {                                                                                 \
            fprintf(stderr, "line %d: not %s; last error: %s\n", __LINE__, #condition, rankrun_last_error()); \
            exit(1);                                                                                        \
        }                                                                                                   \
    } while (0)
#define OK(call) CHECK((call) == RANKRUN_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(rankrun_last_error(), words))

/* Whether the bytes are this text. Frees them. */
static inline bool says(rankrun_bytes bytes, const char *text) {
    bool is_equal = bytes.length == strlen(text) && !strcmp(bytes.data, text);
    free(bytes.data);
    return is_equal;
}
